"""Building and caching, with a script in place of the compiler."""

import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rankwise.devices import virtual
from rankwise.devices.virtual import build

WRITE_OUTPUT = 'while [ "$1" != -o ]; do shift; done; echo built > "$2"'


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Sets what the compiler does. It returns a function that counts its runs."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.setenv("CXX", f"sh {tmp_path / 'compiler'}")

    def set_script(script):
        (tmp_path / "compiler").write_text(f"echo >> {tmp_path / 'runs'}\n{script}\n")
        return lambda: len((tmp_path / "runs").read_text())

    return set_script


def test_several_askers_share_one_build_and_are_told_of_it(compiler):
    runs, lines = compiler(WRITE_OUTPUT), []
    with ThreadPoolExecutor(4) as pool:
        (library,) = set(pool.map(build.library, [lines.append] * 4))
    assert (library.read_text(), runs()) == ("built\n", 1)
    assert sum("compiling the virtual GPUs for torch" in line for line in lines) == 1
    assert build.library(pytest.fail) == library


def test_another_torch_or_source_gets_another_build(compiler, tmp_path, monkeypatch):
    runs = compiler(WRITE_OUTPUT)
    build.library(print)
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "native"))
    build.library(print)
    assert runs() == 1
    (build.SOURCES / "kernel.h").write_text("// changed")
    build.library(print)
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    build.library(print)
    assert runs() == 3


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_killed_build_leaves_no_lock_and_no_half_of_a_library(compiler):
    compiler(f"{WRITE_OUTPUT.replace('built', 'half')}; kill -KILL $PPID")
    builder = multiprocessing.get_context("fork").Process(target=build.library, args=[len])
    builder.start()
    builder.join()
    assert builder.exitcode == -9
    compiler(WRITE_OUTPUT)
    library = build.library(print)
    assert library.read_text() == "built\n"
    assert sorted(path.suffix for path in library.parent.iterdir()) == [".lock", ".so"]


def test_with_no_compiler_the_error_says_what_to_install(compiler, tmp_path, monkeypatch):
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(virtual.BuildError, match=r"'c\+\+' was not found.*apt install g\+\+"):
        build.library(print)


def test_a_failed_build_shows_its_first_error_and_is_tried_again(compiler):
    runs = compiler("echo note; echo 'a.h:1: error: too old' >&2; exit 1")
    for _ in range(2):
        with pytest.raises(virtual.BuildError, match=r"a\.h:1: error: too old\n.*\.log"):
            build.library(print)
    assert runs() == 2


def test_a_cache_that_cannot_be_made_is_named(compiler, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.join(sys.executable, "cache"))
    with pytest.raises(virtual.BuildError, match="Set XDG_CACHE_HOME"):
        build.library(print)


@pytest.mark.parametrize("count", [0, 65])
def test_a_number_of_devices_out_of_range_is_refused(count):
    with pytest.raises(ValueError, match=f"1 to 64 virtual GPUs, not {count}"):
        virtual.install(count, is_users=bool)
