"""pytest's private names cost only the tests that need them."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from suites.harness.sessions import run_pytest

PLAIN = """
import os, pathlib, sys, pytest

def test_plain(request):
    assert request.config.pluginmanager.has_plugin("rankwise-collection")
    pytest.raises(ChildProcessError, os.waitpid, -1, os.WNOHANG)
"""
LISTS_THE_MODULES = """
import pathlib, sys

def pytest_unconfigure():
    assert "torch" not in sys.modules
    assert "rankwise.verdict.events" not in sys.modules, "it brings half of the plugin's cost"
    ours = [module.__file__ for name, module in sys.modules.items() if name.startswith("rankwise")]
    pathlib.Path("loaded").write_text("\\n".join(ours))
"""
MIXED = """
import pytest

def test_ordinary(): ...

@pytest.mark.ranks(2, backend=["gloo", "threads"])
def test_ranked(): ...
"""


def private_names(file):
    """The imports from `_pytest`, and the private attributes of anything but `self` and `sys`."""
    for node in ast.walk(ast.parse(Path(file).read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom) and " _pytest" in ast.unparse(node):
            yield ast.unparse(node)
        is_others = isinstance(node, ast.Attribute) and ast.unparse(node.value) not in (
            "self",
            "sys",
        )
        if is_others and re.fullmatch(r"_(?!_|replace$).*", node.attr):
            yield ast.unparse(node)


def test_a_session_with_no_ranked_test_uses_no_private_name_no_torch_and_no_process(tmp_path):
    (tmp_path / "test_plain.py").write_text(PLAIN)
    (tmp_path / "conftest.py").write_text(LISTS_THE_MODULES)
    (tmp_path / "pyproject.toml").write_text("[tool.pytest.ini_options]\nranks = [1, 2]")
    finished = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True)
    assert finished.returncode == 0, finished.stdout.decode() + finished.stderr.decode()
    loaded = (tmp_path / "loaded").read_text().splitlines()
    assert {(file, name) for file in loaded for name in private_names(file)} == set()
    assert any(private_names(Path(loaded[0]).parent / "plugin/pytest_internals.py"))


@pytest.mark.parametrize(
    ("name", "feature", "spared"),
    [
        ("debugging.pytestPDB._init_pdb", "ranked tests", []),
        ("runner.SetupState", "thread ranks", ["test_ranked[gloo-2ranks]"]),
    ],
)
def test_a_name_that_pytest_has_dropped_gives_one_plain_error(tmp_path, name, feature, spared):
    (tmp_path / "test_mixed.py").write_text(MIXED)
    (tmp_path / "conftest.py").write_text(
        f"from _pytest import debugging, runner\ndef pytest_collection_finish(): del {name}"
    )
    session = run_pytest(tmp_path)
    assert session.status == pytest.ExitCode.TESTS_FAILED, session.output
    assert len(session.results) == 3
    for test, result in session.results.items():
        if test in ("test_ordinary", *spared):
            assert result.outcome == "passed"
        else:
            assert f"cannot provide {feature} with pytest {pytest.__version__}" in result.text
            assert name.rpartition(".")[2] in result.text
