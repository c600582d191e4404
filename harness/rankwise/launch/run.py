"""`rankwise.run`: a function on N ranks, from any process."""

import atexit
import os
import pickle
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import cloudpickle

from rankwise.launch import pickling, settings, snapshots
from rankwise.launch.failure import RankFailure
from rankwise.launch.forking import python_command
from rankwise.launch.function_runner import Invocation, Setting
from rankwise.launch.launcher import Launcher
from rankwise.launch.output import Live
from rankwise.launch.supervisor import Supervisor
from rankwise.launch.template import Template
from rankwise.rank.messages import Job, Layout
from rankwise.rank.snapshots import Snapshot
from rankwise.verdict.events import PhaseEnded
from rankwise.verdict.verdicts import Verdict

Result = TypeVar("Result")


def run(
    fn: Callable[..., Result],
    *args: object,
    ranks: int = 2,
    backend: str = "gloo",
    device: str | None = None,
    timeout: float = settings.DEFAULT_TIMEOUT,
    seed: int = 0,
    check: bool = True,
) -> list[Result]:
    """Call `fn(*args)` on each rank, with the default group ready; return results in rank order.

    Raises `RankFailure` unless every rank returns and their calls match. The function, arguments
    and results travel by cloudpickle, and the ranks are never forked from the caller.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"{fn!r} cannot be called. Pass the function, then its arguments.")
    if not isinstance(seed, int):
        raise settings.SettingError(f"{seed!r} is not a seed. Use a whole number.")
    chosen = settings.read_backend(backend)
    request = settings.read_request([ranks], {"device": device, "check": check})
    layout = Layout(request.sizes[0], chosen, settings.resolve_device(request.device, chosen))
    ends = call_on_ranks(fn, args, layout, settings.read_timeout(timeout), seed, check)
    return [pickle.loads(end.payload) for end in ends if isinstance(end.payload, bytes)]


def call_on_ranks(
    fn: Callable[..., object],
    args: tuple[object, ...],
    layout: Layout,
    timeout: float,
    seed: int,
    check: bool,
    case: type | None = None,
) -> list[PhaseEnded]:
    """How each rank's call ended, if no rank is at fault. `case` is the class, if `fn` runs one."""
    __tracebackhide__ = True
    settings.check_limit(layout.size, layout.backend)
    fix = "Make that object inside the function instead."
    pickled = pickling.dumps((fn, args), "the function or an argument", fix)
    setting = _setting_for(case or fn)
    with _OwnTemplate.of_this_process() as own:
        launcher = own.launcher_for(setting)
        crew = launcher.start_crew(layout, own.command, own.environment_changes(), setting)
        try:
            job = Job(Invocation(setting, pickled), seed)
            supervisor = Supervisor(crew, job, timeout, check, Live())
            ruling = supervisor.await_ruling()
            if case and any(progress.holding for progress in supervisor.judge.ranks):
                fault = supervisor.clean_up()
                ruling = fault if fault and not isinstance(ruling, Verdict) else ruling
            supervisor.output.take()
        finally:
            crew.end()
        own.mention(launcher.why_not_forked)
    seen = [(rank, said) for rank, said in supervisor.remarks if isinstance(said, Snapshot)]
    complaints = [snapshots.keep(snapshot, f"at {layout.size} ranks") for _, snapshot in seen]
    if verdict := ruling if isinstance(ruling, Verdict) else snapshots.ranks_disagree(seen):
        raise RankFailure(str(verdict), verdict.kind, verdict.blamed)
    for complaint in filter(None, complaints):
        raise RankFailure(f"error: {complaint}", "error", range(layout.size))
    return [rank.ended["call"] for rank in supervisor.judge.ranks if "call" in rank.ended]


def _setting_for(thing: Any) -> Setting:
    while isinstance(thing, partial):
        thing = thing.func
    setting = Setting([os.path.abspath(entry) for entry in sys.path], os.getcwd())
    name = getattr(thing, "__module__", None)
    file = getattr(sys.modules.get(name or ""), "__file__", None)
    by_value = name == "__main__" or name in cloudpickle.list_registry_pickle_by_value()
    return setting if by_value or file is None else setting._replace(module=name, file=file)


class _OwnTemplate:
    """The template that this process keeps for `run`. It serves one call at a time."""

    _by_pid: dict[int, "_OwnTemplate"] = {}  # noqa: RUF012 - a forked child must get its own

    def __init__(self) -> None:
        self.command = python_command("rankwise.launch.function_runner")
        self._launcher = Launcher(self._spawn)
        self._lock = threading.Lock()
        self._environment: dict[str, str] = {}
        self._modules: dict[str, tuple[str, int]] = {}
        self._mentioned = False
        atexit.register(self._close, os.getpid())

    @classmethod
    def of_this_process(cls) -> "_OwnTemplate":
        return cls._by_pid.get(os.getpid()) or cls._by_pid.setdefault(os.getpid(), cls())

    def __enter__(self) -> "_OwnTemplate":
        self._lock.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def launcher_for(self, setting: Setting) -> Launcher:
        """A template keeps the modules it has imported, so one that has changed gets a new one."""
        if setting.module and setting.file and os.path.exists(setting.file):
            version = setting.file, os.stat(setting.file).st_mtime_ns
            if self._modules.setdefault(setting.module, version) != version:
                self._launcher.close()
                self._modules = {setting.module: version}
        return self._launcher

    def environment_changes(self) -> dict[str, str | None]:
        _ = self._launcher.template  # starting one is what records its environment
        names = {name for name, _ in os.environ.items() ^ self._environment.items()}
        return {name: os.environ.get(name) for name in names}

    def mention(self, why_not_forked: str) -> None:
        if why_not_forked and not self._mentioned:
            self._mentioned = True
            print(
                f"rankwise: ranks start as clean interpreters, as {why_not_forked}.",
                file=sys.stderr,
            )

    def _spawn(self) -> Template:
        self._environment = dict(os.environ)
        return Template.spawn(self.command)

    def _close(self, pid: int) -> None:
        if pid == os.getpid():
            self._launcher.close()
