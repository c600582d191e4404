"""The manual's examples run as printed.

A `python` block is a whole file, and must pass. If a `report` block follows it, it must instead
fail with those lines. A fragment is fenced as `py`.
"""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import rankwise
import shardwise
from suites.harness.sessions import ROOT, environment, run_pytest

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PREFIXES = {rankwise: ["rankwise"], shardwise: ["shardwise", "sw"]}
BLOCK = re.compile(
    r"^```python\n(.*?)^```\n(?:\n```report\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE
)


class Example(NamedTuple):
    file: str
    source: str
    report: str


def examples():
    for page in PAGES:
        for number, (source, report) in enumerate(BLOCK.findall(page.read_text())):
            named = re.match(r"# (test_\w+\.py)\n", source)
            file = named[1] if named else f"test_{page.stem.replace('-', '_')}_{number}.py"
            yield Example(file, source, report)


TESTS = [each for each in examples() if re.search(r"^ *def test_", each.source, re.MULTILINE)]
SCRIPTS = [each for each in examples() if each not in TESTS]


def session_of(folder, chosen, cold=False):
    for example in chosen:
        (folder / example.file).write_text(example.source)
    return run_pytest(folder, "--tb=short", cold=cold)


def assert_shown(report, output):
    printed = output.splitlines()
    assert [line for line in report.splitlines() if line not in printed] == [], output


def test_the_tests_pass(tmp_path):
    """In a new interpreter, so that one session runs from end to end just as a user's does."""
    session = session_of(tmp_path, [example for example in TESTS if not example.report], cold=True)
    assert (session.status, set(session.outcomes.values())) == (0, {"passed"}), session.output


def test_the_failures_read_as_shown(tmp_path):
    failing = [example for example in TESTS if example.report]
    first = TESTS[0].source.partition("  # the default")
    broken = first[0].replace("ones(1)", "ones(1, dtype=torch.float64 if rank == 2 else None)")
    front_page = re.search(r"```text\n(.*?)```", PAGES[0].read_text(), re.DOTALL)[1]
    failing.append(Example(TESTS[0].file, broken + first[2][first[2].index("\n") :], front_page))
    session = session_of(tmp_path, failing)
    for example in failing:
        assert_shown(example.report, session.output)


@pytest.mark.slow
def test_the_command_on_the_front_page_reads_as_shown(tmp_path):
    page = PAGES[0].read_text()
    script = re.search(r"```py\n(# train\.py\n.*?)```", page, re.DOTALL)[1]
    command, report = re.search(r"```console\n\$ (.*?)\n(.*?)```", page, re.DOTALL).groups()
    (tmp_path / "train.py").write_text(script)
    finished = subprocess.run(
        [sys.executable, "-m", *shlex.split(command, comments=True)],
        cwd=tmp_path,
        env=environment(tmp_path),
        capture_output=True,
        text=True,
    )
    output = finished.stdout + finished.stderr
    assert finished.returncode == 1 and "Traceback" not in output, output
    assert_shown(report, output)


@pytest.mark.parametrize("example", SCRIPTS, ids=lambda example: example.file)
def test_the_script_runs(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(example.source)
    assert "assert" in example.source
    runpy.run_path("script.py", run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
        assert anchor in ("", *anchors), f"{file}#{anchor}"


def mentions(text, package, name):
    """Whether the text has the name as code. Alone in backticks, a plain word may mean anything."""
    forms = [rf"\b(?:{'|'.join(PREFIXES[package])})\.{name}\b", rf"`@?{name}\("]
    if not re.fullmatch("[a-z]+", name):
        forms.append(rf"`{name}[`.]")
    return any(re.search(form, text) for form in forms)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Call `rankwise.run`.", True),
        ("`run(function)` returns a list.", True),
        ("Tests run on ranks.", False),
        ("The script `run`, or `subprocess.run(command)`.", False),
        ("`rankwise.runner` and `sw.run`", False),
    ],
)
def test_only_code_counts_as_a_mention(text, expected):
    assert mentions(text, rankwise, "run") == expected


@pytest.mark.parametrize("package", [rankwise, shardwise], ids=lambda package: package.__name__)
def test_every_public_name_is_in_the_manual(package):
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in package.__all__ if not mentions(manual, package, name)] == []
