"""Every private name of `multiprocessing` and `concurrent.futures` that the parent's side uses."""

import importlib
import multiprocessing.context
import multiprocessing.process
import sys
import threading
import weakref
from collections.abc import Callable
from multiprocessing import connection, forkserver, resource_tracker, spawn, util
from multiprocessing.managers import SyncManager
from multiprocessing.pool import ApplyResult, Pool
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, NamedTuple

from rankwise.patching import Patch, patch

Popen = Any  # a parent's handle on one child, of the class that its start method has

_POOL_MODULES = ("multiprocessing.pool", "concurrent.futures.process")
_NEW_INTERPRETERS = {"spawn": "SpawnProcess", "forkserver": "ForkServerProcess"}
# The place of `timeout` among the arguments. A barrier is left out, as its manager keeps its limit.
_BLOCKING_REQUESTS = {
    **{
        (kind, method): place
        for kind in ("Queue", "JoinableQueue")
        for method, place in (("get", 1), ("put", 2), ("join", 0))
    },
    **{(kind, "acquire"): 1 for kind in ("Lock", "RLock", "Semaphore", "BoundedSemaphore")},
    **{(kind, "wait"): 0 for kind in ("Event", "Condition")},
}


def _opened(owner: object) -> Any:
    return owner


def settings_of(process: BaseProcess) -> dict[str, object]:
    """They reach the child under every start method, and its own children inherit them."""
    settings: dict[str, object] = _opened(process)._config
    return settings


def name_of(process: BaseProcess) -> str:
    return str(_opened(process)._name)


def around_bootstrap(before: Callable[[BaseProcess], None]) -> Patch:
    """Call `before` in each child, just before `multiprocessing` runs it."""
    bootstrap = _opened(BaseProcess)._bootstrap

    def prepared(process: BaseProcess, *args: object, **kwargs: object) -> object:
        before(process)
        return bootstrap(process, *args, **kwargs)

    return patch(BaseProcess, "_bootstrap", prepared, reason="a child may become a rank")


def replace_popen(make: Callable[[str, Callable[[Any], Popen], BaseProcess], Popen]) -> list[Patch]:
    """`make` gets the start method, the way in which that starts a process, and the process."""
    patches = []
    for method, name in _NEW_INTERPRETERS.items():
        kind = getattr(multiprocessing.context, name)

        def popen(process: BaseProcess, method: str = method, cold: Any = kind._Popen) -> Popen:
            return make(method, cold, process)

        patches.append(patch(kind, "_Popen", staticmethod(popen), reason="children start warm"))
    return patches


def is_pool_worker(process: BaseProcess) -> bool:
    return getattr(getattr(process, "_target", None), "__module__", "") in _POOL_MODULES


def task_queue_of(process: BaseProcess) -> "weakref.ref[object] | None":
    """What tells the workers of one pool from another's. Ask before the process is started."""
    return weakref.ref(_opened(process)._args[0]) if is_pool_worker(process) else None


def acts_only_on_request(process: BaseProcess) -> bool:
    """Whether it is a `Manager()`'s server or a pool's worker, with no code of the test's to begin
    with. Ask before the process is started.
    """
    if is_pool_worker(process):
        return _opened(process)._args[2] is None  # its initializer
    serves = getattr(getattr(process, "_target", None), "__self__", None) is SyncManager
    return serves and _opened(process)._args[5] is None


class Request(NamedTuple):
    """A call on a proxy, to the manager that keeps its object."""

    blocks: bool  # until another process acts
    timeout: object


def request_in(frame: FrameType) -> Request | None:
    if frame.f_code.co_name != "_callmethod":
        return None
    proxy, method, args, keywords = map(frame.f_locals.get, ("self", "methodname", "args", "kwds"))
    place = _BLOCKING_REQUESTS.get((_opened(proxy)._token.typeid, str(method)))
    if place is None:
        return Request(blocks=False, timeout=None)
    given = _opened(args)[place:]
    return Request(blocks=True, timeout=given[0] if given else _opened(keywords).get("timeout"))


def queues_without_backlog() -> list[object]:
    """The task queues of the pools of processes whose every task has returned."""
    queues = [each.call_queue for each in _executor_managers() if not each.pending_work_items]
    for thread in threading.enumerate():
        if getattr(thread, "_target", None) == _opened(Pool)._handle_workers:
            arguments = getattr(thread, "_args", ())  # they go as the thread ends
            if arguments and not arguments[0]:
                queues.append(arguments[6])
    return queues


def _executor_managers() -> list[Any]:
    return list(getattr(sys.modules.get("concurrent.futures.process"), "_threads_wakeups", ()))


class Backlog(NamedTuple):
    """The tasks of one pool that have not returned."""

    task_queue: object
    tasks: int


def backlog_behind(awaited: object) -> Backlog | None:
    """That of the pool of processes to which a result, a future or a manager thread belongs."""
    if isinstance(awaited, ApplyResult):
        jobs = list(_opened(awaited)._cache.values())
        tasks = sum(getattr(job, "_number_left", 1) for job in jobs)
        return Backlog(getattr(_opened(awaited)._pool, "_inqueue", None), tasks)
    for manager in _executor_managers():
        futures = [item.future for item in list(manager.pending_work_items.values())]
        if any(awaited is each for each in (manager, *futures)):
            return Backlog(manager.call_queue, len(futures))
    return None


def idle_workers_of(pool: Pool) -> list[int]:
    """The pids of all its workers, if it has no task left."""
    return [] if _opened(pool)._cache else [getattr(w, "pid", 0) for w in _opened(pool)._pool]


def fail_tasks_behind(result: ApplyResult[object], error: Exception) -> None:
    """A pool waits for ever for the task of a worker that died, also when it is joined."""
    for job in list(_opened(result)._cache.values()):
        if isinstance(job, ApplyResult):
            for _ in range(getattr(job, "_number_left", 1)):
                _opened(job)._set(0, (False, error))


def live_children() -> set[int]:
    """Do as `active_children`, without reaping any: the caller's thread may be joining them."""
    pids = set()
    for process in list(_opened(multiprocessing.process)._children):
        try:
            if not connection.wait([process.sentinel], 0):
                pids.add(process.pid)
        except (OSError, ValueError):  # it has been closed
            continue
    return pids


def interpreter_flags() -> list[str]:
    flags: list[str] = _opened(util)._args_from_interpreter_flags()
    return flags


def fork_servers_imports() -> list[str]:
    """What `set_forkserver_preload` has asked for."""
    return [name for name in _opened(forkserver)._forkserver._preload_modules if name != "__main__"]


def import_as_a_child_does(preparation: dict[str, Any], modules: tuple[str, ...]) -> None:
    process = _opened(multiprocessing.current_process())
    process._inheriting = True  # a module that starts processes as it is imported is refused
    try:
        spawn.prepare(preparation)
        for module in modules:
            importlib.import_module(module)
    finally:
        del process._inheriting


def run_child(data: int, parent: int, tracker: int, inherited: list[int]) -> int:
    """Read a process from the descriptor `data`, run it, and return its exit code."""
    _opened(resource_tracker)._resource_tracker._fd = tracker
    _opened(forkserver)._forkserver._inherited_fds = inherited
    return int(_opened(spawn)._main(data, parent))
