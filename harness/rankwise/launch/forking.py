"""What makes forking safe, and what ties a process's life to its parent's."""

import ctypes
import os
import resource
import signal
import sys
import warnings
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_LINUX = sys.platform == "linux"
_SET_PARENT_DEATH_SIGNAL = 1
_SET_CHILD_SUBREAPER = 36
_OMP_PAUSE_SOFT = 1
_MADV_COLLAPSE = 25
_MOST_KB_TO_COPY = 1 << 20
_libc = ctypes.CDLL(None)


def fork() -> int:
    for stream in (sys.stdout, sys.stderr):
        if stream and not stream.closed:
            stream.flush()
    with warnings.catch_warnings():
        # Python 3.12 warns of any other thread, such as xdist's reader, which no child needs.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def park_openmp() -> None:
    """After one OpenMP op in the parent, a child would hang on its first, waiting for the pool."""
    if not _LINUX:
        return
    mapped = {line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    for path in mapped:
        if os.path.basename(path).startswith("libgomp") and os.path.exists(path):
            pause = getattr(ctypes.CDLL(path), "omp_pause_resource_all", None)
            if pause:
                pause(_OMP_PAUSE_SOFT)


def use_huge_pages() -> None:
    """Move this process's heap to huge pages, so that a fork has few to map, and an exit to unmap.

    A fork still copies only the 4 kB that it writes to. Before Linux 6.1 this does nothing. The
    move is a copy of what may be shared with the parent, so a heap full of data stays as it is.
    """
    if not _LINUX or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > _MOST_KB_TO_COPY:
        return
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, access, _, _, _, *name = line.split()
        if access == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in addresses.split("-"))
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)


def why_not_forked() -> str:
    """Why ranks forked from this process could not use torch; empty if they can."""
    if not _LINUX:
        return f"forking is unsafe on {sys.platform}"
    torch = sys.modules.get("torch")
    if torch is None or torch.version.cuda is None:
        return ""
    from rankwise.devices.gpus import are_virtual, driver_has_started, visible_gpus
    from rankwise.rank.torch_internals import cuda_is_unusable_here

    if are_virtual():
        return ""
    pid = fork()
    if pid == 0:
        os._exit(cuda_is_unusable_here())
    # With no GPU, torch marks the fork as bad all the same, but no rank has any use for CUDA.
    unusable = os.waitpid(pid, 0)[1] != 0 or driver_has_started()
    if not (unusable and visible_gpus()):
        return ""
    return (
        "CUDA was initialised while the tests were imported (by a tensor on cuda, a backward(), "
        "or torch.cuda.is_available() without PYTORCH_NVML_BASED_CUDA_CHECK=1)"
    )


def adopt_orphans() -> None:
    """Become the parent of every descendant that loses its own, daemons included."""
    if _LINUX:
        _libc.prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def die_with(parent: int) -> None:
    if _LINUX:
        _libc.prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)


def signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
        os.killpg(leader, number)


def end_children(spare: Collection[int] = ()) -> None:
    """Kill this process's children, and theirs as it adopts them."""
    while doomed := _children().difference(spare):
        for pid in doomed:
            os.kill(pid, signal.SIGKILL)
        for pid in doomed:
            os.waitpid(pid, 0)


def split_off_keeper() -> None:
    """Return in a child, and stay behind to end all that it leaves, however it ends.

    The child cannot clean up after its own SIGKILL. If the keeper is killed, the child's parent
    changes, which it can watch for.
    """
    if not _LINUX:
        return
    parent = os.getppid()
    adopt_orphans()
    child = fork()
    if child == 0:
        return
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD, signal.SIGTERM})
        while os.getppid() == parent and os.waitpid(child, os.WNOHANG)[0] == 0:
            woken_by = signal.sigtimedwait({signal.SIGCHLD, signal.SIGTERM}, 0.5)
            if woken_by and woken_by.si_signo == signal.SIGTERM:
                break
        end_children()
    finally:
        os._exit(0)


def _children() -> set[int]:
    """The children of this process's main thread, adopted ones included."""
    if not _LINUX:
        return set()
    me = os.getpid()
    try:
        return set(map(int, Path(f"/proc/{me}/task/{me}/children").read_text().split()))
    except FileNotFoundError:  # a kernel built without that file
        return {int(pid) for pid in os.listdir("/proc") if pid.isdigit() and _parent(pid) == me}


def _parent(pid: str) -> int | None:
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    except OSError:
        return None


def python_command(module: str, *arguments: str) -> list[str]:
    """A clean interpreter that finds modules as this one does, and calls `module.main()`."""
    start = (
        "import os, sys; sys.path[:] = sys.argv.pop(1).split(os.pathsep); "
        "from rankwise.rank.environment import pretend_hostname; pretend_hostname(); "
        f"from {module} import main; main()"
    )
    return [sys.executable, "-c", start, os.pathsep.join(map(str, sys.path)), *arguments]
