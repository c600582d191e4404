"""Tells a thread that is known to be idle from one that may yet make a call.

`test_canaries.py` fails when a library moves a function that is named here.
"""

from collections.abc import Sequence

from rankwise.rank.frames import Step, is_ours

# Loops that only wait for work from another thread of the rank, and run no code of the test's.
# A loop that waits for the outside world, as asyncio's does, may run a callback at any time.
IDLE_LOOPS = {
    "concurrent/futures/thread.py": ("_worker",),
    "logging/handlers.py": ("dequeue",),
    "multiprocessing/pool.py": ("_handle_tasks", "_wait_for_updates", "worker"),
    "multiprocessing/queues.py": ("_feed",),
    "multiprocessing/resource_sharer.py": ("_serve",),
    "torch/_inductor/compile_worker/subproc_pool.py": ("_recv_msg",),
    "torch/_inductor/compile_worker/timer.py": ("check",),
    "torch/utils/data/_utils/pin_memory.py": ("do_one_step",),
    "tqdm/_monitor.py": ("run",),
}
# What those loops wait in.
WAITING_FILES = (
    "/multiprocessing/connection.py",
    "/multiprocessing/queues.py",
    "/multiprocessing/synchronize.py",
    "/queue.py",
    "/selectors.py",
    "/socket.py",
    "/threading.py",
)


def may_make_calls(steps: Sequence[Step]) -> bool:
    """Whether a background thread, given by its stack from the inside out, is not known as idle."""
    if all(is_ours(code.co_filename) for code, _, _ in steps):
        return False
    for code, _, _ in steps:
        file = code.co_filename
        for ending, functions in IDLE_LOOPS.items():
            if code.co_name in functions and file.endswith(ending):
                return False
        if not file.endswith(WAITING_FILES):
            return True
    return True
