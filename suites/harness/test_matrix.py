"""The profiles, tox.ini and the workflows describe one matrix."""

import configparser
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from rankwise.backends import BACKENDS
from rankwise.plugin import options, virtual_gpus

ROOT = Path(__file__).parents[2]
PROFILES = {
    "quick": {"backends": ("gloo",), "sizes": (2,), "reuse": True},
    "gloo": {"backends": ("gloo",), "sizes": None},
    "threads": {"backends": ("threads",), "sizes": None},
    "sweep": {"backends": ("gloo", "threads"), "sizes": (1, 2, 3, 4, 5, 6, 7, 8), "schedules": 20},
    "gpu": {"backends": ("nccl", "gloo"), "device": "cuda", "require_devices": True},
    "virtual": {"backends": ("nccl",), "virtual_gpus": 8},
}
VERSIONS = [f"{end}-{of}" for end in ("oldest", "newest") for of in ("pytest", "torch", "python")]
WORKFLOWS = {path.stem: path.read_text() for path in (ROOT / ".github/workflows").glob("*.yml")}


@pytest.fixture(scope="module")
def tox(tmp_path_factory):
    """Each environment's settings, as tox itself reads them."""
    crossed = [f"{profile}-{size}" for profile in PROFILES for size in range(1, 9)]
    others = [
        "lint",
        "type",
        "harness",
        "torchrec",
        "ecosystem",
        "conformance",
        "soak",
        "tensor-ops",
        "reproduce",
        *VERSIONS,
    ]
    command = [sys.executable, "-m", "tox", "config", "--colored=no", "--core"]
    command += ["--workdir", tmp_path_factory.mktemp("tox")]
    command += ["-e", ",".join([*PROFILES, *crossed, *others])]
    command += ["-k", "commands", "commands_pre", "pass_env", "labels", "base_python"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TOX")}
    shown = subprocess.run(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    parser = configparser.ConfigParser(interpolation=None)
    parser.read_string(shown.stdout)
    return {name.removeprefix("testenv:"): dict(parser[name]) for name in parser.sections()}


@pytest.fixture(scope="module")
def labels(tox):
    lines = (line.partition("=") for line in tox["tox"]["labels"].strip().splitlines())
    return {label: set(re.findall(r"[\w-]+", names)) for label, _, names in lines}


def commands_of(settings):
    return [shlex.split(line) for line in settings["commands"].strip().splitlines()]


def test_every_profile_is_an_argument_file():
    assert {path.stem for path in ROOT.glob("configs/*.args")} == set(PROFILES)
    for path in ROOT.glob("configs/*.args"):
        # pytest takes a blank line for a path, and knows no comments.
        assert all(re.fullmatch(r"--\S+", line) for line in path.read_text().splitlines())


@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_sets_what_its_name_says(pytester, profile, monkeypatch):
    monkeypatch.setattr(virtual_gpus, "install", lambda number: None)  # they would stay for good
    chosen = options.read(pytester.parseconfig(f"@{ROOT}/configs/{profile}.args"))
    settings = {name: getattr(chosen, name) for name in PROFILES[profile]}
    settings["backends"] = tuple(backend.name for backend in chosen.backends)
    assert settings == PROFILES[profile]


def test_tox_crosses_each_profile_with_each_rank_count(tox):
    for profile in PROFILES:
        for size in range(1, 9):
            words = commands_of(tox[f"{profile}-{size}"])[0]
            # The count comes later, so that it overrides the profile's own.
            assert words.index(f"@configs/{profile}.args") < words.index(f"--ranks={size}")
            assert words[-3:] == ["suites/regressions", "suites/runtime", "suites/upstream"]
        assert not any(word.startswith("--ranks") for word in commands_of(tox[profile])[0])


def test_every_job_with_tests_writes_reports_and_fails_if_none_ran(tox):
    for name in tox.keys() - {"tox", "lint", "type"}:
        tests, guard, *_ = commands_of(tox[name])  # the soak has a second run
        assert f"--junitxml=reports/{name}/junit.xml" in tests
        assert f"--rank-trace=reports/{name}/traces" in tests
        assert guard[1:] == [".ci/require_tests.py", f"reports/{name}/junit.xml"]


def test_only_newest_torch_installs_an_unpinned_torch(tox):
    for name in tox.keys() - {"tox"}:
        installs = [line for line in tox[name]["commands_pre"].splitlines() if " -e " in line]
        pins = "configs/oldest-torch.txt" if name == "oldest-torch" else "configs/constraints.txt"
        assert all((pins in line) != (name == "newest-torch") for line in installs)
        assert {"PIP_*", "HF_*"} <= set(tox[name]["pass_env"].split())


def test_the_oldest_environments_run_the_floors_that_are_declared(tox):
    project = (ROOT / "pyproject.toml").read_text()
    dependencies = re.search(r"^dependencies = \[(.*?)\]", project, re.MULTILINE | re.DOTALL)[1]
    floors = dict(re.findall(r'"([\w-]+)>=([\d.]+)"', dependencies))
    pins = "".join(path.read_text() for path in ROOT.glob("configs/oldest-*.txt"))
    pinned = dict(re.findall(r"^([\w-]+)==(\d+\.\d+)", pins, re.MULTILINE))

    assert len(floors) == dependencies.count(",")
    assert floors == {name: pinned.get(name) for name in floors}
    assert "configs/oldest-pytest.txt" in tox["oldest-pytest"]["commands_pre"]
    python = tox["oldest-python"]["base_python"].removeprefix("python")
    assert f'requires-python = ">={python}"' in project


def test_the_oldest_and_the_newest_of_each_have_a_job_and_a_python(tox, labels):
    assert set(VERSIONS) <= labels["versions"] | labels["nightly"]
    action = (ROOT / ".github/actions/tox/action.yml").read_text().split()
    for name in ("oldest-python", "newest-python", "oldest-torch"):
        assert tox[name]["base_python"].removeprefix("python") in action


def test_pull_requests_run_every_suite_and_1_2_and_4_ranks(tox, labels):
    jobs = labels["pull-request"]
    assert {f"{backend}-{size}" for backend in ("gloo", "threads") for size in (1, 2, 4)} <= jobs
    assert {"lint", "type", "harness", "virtual"} <= jobs
    words = {word for job in jobs for command in commands_of(tox[job]) for word in command}
    # The harness job collects by default, so a new suite runs there.
    left_out = {word.removeprefix("--ignore=") for word in words if word.startswith("--ignore=")}
    assert left_out | {"suites/torchrec", "suites/gpus"} == {
        word for word in words if word.startswith("suites/")
    }


def test_the_workflows_take_their_jobs_from_the_labels_of_tox(tox, labels):
    used = re.findall(r"^ +label: (\S+)$", "".join(WORKFLOWS.values()), re.MULTILINE)
    assert sorted(used) == sorted(labels)
    assert set().union(*labels.values()) <= tox.keys()


def test_the_self_hosted_runner_is_off_by_default_and_never_runs_a_pull_request():
    assert [name for name, text in WORKFLOWS.items() if "self-hosted" in text] == ["gpu"]
    assert "if: vars.GPU_RUNNER == 'true'" in WORKFLOWS["gpu"]
    assert "pull_request" not in WORKFLOWS["gpu"]


def test_no_expression_is_pasted_into_a_shell_script():
    text = "".join(path.read_text() for path in ROOT.glob(".github/**/*.yml"))
    scripts = re.findall(r"^( +(?:- )?)run: (.*(?:\n\1 .*)*)", text, re.MULTILINE)
    assert len(scripts) == text.count(" run: ")
    assert not [script for _, script in scripts if "${{" in script]


@pytest.mark.parametrize(
    ("cases", "code"),
    [
        ("", 1),
        ("<testcase><skipped/></testcase>", 1),
        ("<testcase><skipped/></testcase><testcase/>", 0),
    ],
)
def test_a_report_in_which_no_test_ran_fails_the_job(tmp_path, cases, code):
    report = tmp_path / "junit.xml"
    report.write_text(f"<testsuites><testsuite>{cases}</testsuite></testsuites>")
    ended = subprocess.run([sys.executable, ROOT / ".ci/require_tests.py", report], check=False)
    assert ended.returncode == code


def reproduce(test, ranks):
    arguments = runpy.run_path(str(ROOT / ".ci/reproduce.py"))["arguments"]
    return arguments({"REPRODUCE_TEST": test, "REPRODUCE_RANKS": ranks})


@pytest.mark.parametrize("backend", BACKENDS)
def test_reproduce_passes_a_test_on_as_one_argument_at_the_given_size(backend):
    assert reproduce(f"t.py::test[a b;$HOME-{backend}-4ranks]", "3")[:2] == [
        "t.py::test[a b;$HOME-gloo-3ranks]",
        "--ranks=3",
    ]


@pytest.mark.parametrize(
    ("test", "ranks"), [("--basetemp=.", "2"), ("@file", "2"), (" ", "2"), ("t.py", "2 -x")]
)
def test_reproduce_refuses_what_pytest_would_take_for_an_option(test, ranks):
    with pytest.raises(SystemExit, match="is not a"):
        reproduce(test, ranks)
