"""`rankwise.run_script`: a script on N ranks, as torchrun would start it."""

import importlib.util
import os
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from importlib.machinery import PathFinder
from typing import NamedTuple

from rankwise.launch import settings
from rankwise.launch.output import Live
from rankwise.launch.plan import Plan
from rankwise.launch.run import call_on_ranks, plan_for_call
from rankwise.launch.script_runner import run_as_main
from rankwise.launch.settings import SettingError
from rankwise.launch.supervisor import Audience
from rankwise.verdict.injected import Target

NO_GROUP = (
    "no rank made a process group, so no call was checked. If the script starts its own "
    "processes, as with mp.spawn, they were not watched."
)


class Script(NamedTuple):
    """A script or a module that exists, with its arguments."""

    command: tuple[str, ...]  # what follows `python`
    first_in_path: str  # where Python would look first for its modules

    @classmethod
    def find(cls, words: Sequence[object]) -> "Script":
        command = tuple(map(_read_word, words))
        if command[0] != "-m":
            return cls(command, _folder_of_script(command[0]))
        if len(command) < 2:
            raise SettingError("-m needs the name of a module, such as package.train.")
        _check_module(command[1])
        return cls(command, os.getcwd())

    @property
    def name(self) -> str:
        return self.command[1] if self.command[0] == "-m" else self.command[0]

    def run(
        self,
        plan: Plan,
        seed: int,
        new_audience: Callable[[], Audience],
        replay: Target | None = None,
    ) -> bool:
        """Returns whether any rank made a process group. Raises `RankFailure` for a verdict."""
        __tracebackhide__ = True
        check_backend(plan)
        ends = call_on_ranks(
            run_as_main,
            self,
            plan,
            seed,
            new_audience=new_audience,
            for_script=True,
            name=self.name,
            replay=replay,
        )
        return any(pickle.loads(end.payload) for end in ends if isinstance(end.payload, bytes))


def run_script(
    script: str | os.PathLike[str],
    *args: str | os.PathLike[str] | int | float,
    ranks: int = 2,
    backend: str = "gloo",
    device: str | None = None,
    timeout: float = settings.DEFAULT_TIMEOUT,
    seed: int = 0,
    check: settings.Check = True,
    init: bool = False,
    nodes: int = 1,
    start: str = "fork",
    virtual_gpus: int = 0,
) -> list[str]:
    """Run a script, or `"-m", module`, as `__main__` on each rank, with torchrun's environment.

    Returns each rank's standard output, in rank order. Raises `RankFailure` unless every rank ends
    with exit code 0 and their calls match.
    """
    __tracebackhide__ = True
    found = Script.find([script, *args])
    arguments = {"device": device, "timeout": timeout, "check": check}
    arguments |= {"init": init, "nodes": nodes, "start": start}
    plan = plan_for_call(ranks, backend, seed, virtual_gpus, arguments)
    output = _KeptLive()
    if not (found.run(plan, seed, output.new_audience) or plan.init):
        print(f"rankwise: {NO_GROUP}", file=sys.stderr)
    return [output.stdout[rank].decode(errors="replace") for rank in range(plan.size)]


def check_backend(plan: Plan) -> None:
    if plan.backend.shares_process:
        raise SettingError(
            "a script cannot run on thread ranks, which would share its globals, its modules and "
            "sys.argv. Use gloo."
        )


class _KeptLive:
    """An `Output` that is live, and also keeps the whole of each rank's standard output."""

    def __init__(self) -> None:
        self.stdout: defaultdict[int, bytearray] = defaultdict(bytearray)
        self._live = Live()

    def new_audience(self) -> Audience:
        """Where faults are injected, only the last attempt's output is kept."""
        self.stdout.clear()
        return Audience(self)

    def write(self, rank: int, stream: str, data: bytes) -> None:
        if stream == "stdout":
            self.stdout[rank] += data
        self._live.write(rank, stream, data)

    def take(self, blamed: Collection[int] = ()) -> list[tuple[str, str, str]]:
        return self._live.take()


def _read_word(word: object) -> str:
    if isinstance(word, os.PathLike):
        return os.fsdecode(word)
    if isinstance(word, str | int | float):
        return str(word)
    raise TypeError(
        f"{word!r} cannot be a word of a command. Give the script and each argument by itself, "
        'as in run_script("train.py", "--steps=2").'
    )


def _folder_of_script(file: str) -> str:
    if os.path.isfile(file):
        return os.path.dirname(os.path.realpath(file))
    if os.path.isdir(file):
        raise SettingError(f"{file} is a folder. Name a script in it, or a module after -m.")
    first_word = file.partition(" ")[0]
    if first_word in ("python", "python3", "torchrun"):
        fix = f"Leave out {first_word}, and name the script itself."
    elif os.path.isfile(first_word):
        fix = "Give each of its arguments as a word of its own."
    else:
        fix = "Check its path; a module's name goes after -m."
    where = "" if os.path.isabs(file) else f" in {os.getcwd()}"
    raise FileNotFoundError(f"there is no script {file!r}{where}. {fix}")


def _check_module(name: str) -> None:
    """Only its top package, as looking inside that would import it here, where RANK is not set."""
    top = name.partition(".")[0]
    if name.endswith(".py") and os.path.isfile(name):
        raise SettingError(f"{name} is a file. Leave out -m.")
    if not (top and (PathFinder.find_spec(top, [os.getcwd()]) or importlib.util.find_spec(top))):
        raise ModuleNotFoundError(
            f"there is no module {name!r} in {os.getcwd()}, and none is installed.", name=name
        )
