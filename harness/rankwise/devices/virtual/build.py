"""Compiles the device's C++ against the installed torch, once, and keeps the result."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import torch

from rankwise.devices.file_locks import FileLock

SOURCES = Path(__file__).with_name("native")
_INSTALL_A_COMPILER = (
    "Install g++ 11 or newer (`apt install g++`, `dnf install gcc-c++` or "
    "`conda install -c conda-forge cxx-compiler`), or name a C++20 compiler in CXX."
)


class BuildError(RuntimeError):
    """The device's C++ could not be compiled. The message says what to do."""


def library(announce: Callable[[str], object]) -> Path:
    """The compiled library. If it must be built first, `announce` gets a line that says so."""
    target = _cache() / f"virtual-gpus-{_fingerprint()}.so"
    if target.exists():
        return target
    command = compile_command()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(target.with_suffix(".lock"))
    except OSError as error:
        raise BuildError(
            f"virtual GPUs keep their compiled part in {target.parent}, which cannot be written "
            f"({error.strerror}). Set XDG_CACHE_HOME to a folder that can."
        ) from None
    with closing(lock):
        if not lock.take(exclusive=True):
            announce("rankwise: waiting for another process to compile the virtual GPUs")
            lock.wait()
        if not target.exists():
            announce(
                f"rankwise: compiling the virtual GPUs for torch {torch.__version__}. "
                "This happens once, and takes about half a minute."
            )
            _compile(command, target)
    return target


def compile_command() -> list[str]:
    """The compiler with all that it needs to read the source."""
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if shutil.which(compiler[0]) is None:
        raise BuildError(
            f"virtual GPUs need a C++ compiler on first use, and {compiler[0]!r} was not found. "
            + _INSTALL_A_COMPILER
        )
    return [
        *compiler,
        "-std=c++20",
        "-DAT_PER_OPERATOR_HEADERS",
        "-DNDEBUG",
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        "-isystem",
        str(_torch_library().parents[1] / "include"),
        str(SOURCES / "device.cpp"),
    ]


def _compile(command: Sequence[str], target: Path) -> None:
    # The compiler of a build that was killed may still be writing, so each has a draft of its own.
    for stale in target.parent.glob(f"{target.stem}.*.draft"):
        stale.unlink(missing_ok=True)
    draft = target.with_suffix(f".{os.getpid()}.draft")
    options = ["-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-o", str(draft)]
    options += [f"-L{_torch_library().parent}", "-lc10", "-ltorch_cpu"]
    if sys.platform == "darwin":
        options += ["-undefined", "dynamic_lookup"]  # Python's functions are found at load time.
    result = subprocess.run(
        [*command, *options],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if result.returncode != 0:
        log = target.with_suffix(".log")
        log.write_text(f"{shlex.join(result.args)}\n{result.stdout}")
        errors = [line for line in result.stdout.splitlines() if "error" in line]
        raise BuildError(
            f"the virtual GPUs did not compile for torch {torch.__version__}: "
            f"{errors[0] if errors else f'the compiler exited with {result.returncode}'}\n"
            f"Its whole output is in {log}. {_INSTALL_A_COMPILER}"
        )
    draft.replace(target)


def _torch_library() -> Path:
    """Under conda, torch's folder has only a link to it, and the headers are beside the file."""
    suffix = "dylib" if sys.platform == "darwin" else "so"
    return (Path(torch.__file__).parent / "lib" / f"libtorch_cpu.{suffix}").resolve()


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rankwise"


def _fingerprint() -> str:
    """Differs between any two builds of torch, and any two versions of the source."""
    # conda's builds of one version differ in nothing but their library.
    size = _torch_library().stat().st_size
    build = (torch.__version__, torch.version.git_version, size, platform.machine())
    digest = hashlib.sha256(repr((build, platform.libc_ver())).encode())
    for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cpp")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
