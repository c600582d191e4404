"""Every private name of torch that adoption uses. All of `torch.testing._internal` is private.

The modules are looked up, not imported: they are loaded if there is anything to adopt.
"""

import inspect
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rankwise.patching import patch

Case = Any  # an instance of MultiProcessTestCase

_DISTRIBUTED = "torch.testing._internal.common_distributed"
_UTILS = "torch.testing._internal.common_utils"

# A class that overrides one of these, or reads one of those, relies on torch's own processes.
LAUNCHER_METHODS = ("_start_processes", "_join_processes", "_check_return_codes")
LAUNCHER_STATE = frozenset({"processes", "pid_to_pipe"})

# For each method that is replaced or called: its parameters, and names that its code must use.
_EXPECTED = {
    "_start_processes": ("self proc", "_run _current_test_name file_name world_size"),
    "_join_processes": ("self fn", "get_timeout _check_return_codes"),
    "_check_return_codes": ("self fn elapsed_time", "TEST_SKIPS skip_return_code_checks"),
    "_current_test_name": ("self", ""),
    "join_or_run": ("self fn", ""),
    "_run": ("cls rank test_name file_name parent_pipe kwargs", "run_test"),
    "run_test": ("self test_name parent_pipe", "set_rng_seed"),
}
_GLOBALS = {
    _DISTRIBUTED: {"TEST_SKIPS", "TIMEOUT_OVERRIDE", "get_timeout"},
    _UTILS: {"IS_SANDCASTLE", "set_rng_seed"},
}


class Arguments(NamedTuple):
    """What torch passes to `_run` in each process, less the rank and the pipe."""

    test_name: str
    file_name: str
    fake_pg: bool


def multi_process_test_case() -> type | None:
    return getattr(sys.modules.get(_DISTRIBUTED), "MultiProcessTestCase", None)


def version() -> str:
    return str(sys.modules["torch"].__version__)


def recognised() -> bool:
    """Whether torch's class is still built the way that the functions below assume."""
    base = multi_process_test_case()
    for name, (parameters, uses) in _EXPECTED.items():
        method = inspect.getattr_static(base, name, None)
        function = getattr(method, "__func__", method)
        if not inspect.isfunction(function):
            return False
        if list(inspect.signature(function).parameters) != parameters.split():
            return False
        if not set(uses.split()) <= set(function.__code__.co_names):
            return False
    return all(names <= set(dir(sys.modules.get(module))) for module, names in _GLOBALS.items())


def stand_ins(start: Callable[[Any], None], join: Callable[[Any], None]) -> dict[str, object]:
    """The attributes that replace torch's launcher on one instance."""
    return {"_start_processes": start, "_join_processes": join}


def start_as_before(case: Case, process_class: object) -> None:
    type(case)._start_processes(case, process_class)


def join_as_before(case: Case, test: object) -> None:
    type(case)._join_processes(case, test)


def has_processes(case: Case) -> bool:
    return bool(getattr(case, "processes", None))


def arguments_of(case: Case) -> Arguments:
    return Arguments(case._current_test_name(), case.file_name, getattr(case, "fake_pg", False))


def is_own_file(file: Path) -> bool:
    """Whether `file_name` is still the temporary file that torch's `setUp` made."""
    named = re.fullmatch(rf"{tempfile.gettempprefix()}\w{{8}}", file.name)
    return bool(named) and file.parent == Path(tempfile.gettempdir()) and file.is_file()


def has_own_exit_codes(case: Case, test: object = None) -> bool:
    """Whether the class declares that this test's processes may end in other ways than exit 0."""
    # The method is wrapped by `join_or_run`, and the lists hold what it wraps.
    test = test or getattr(getattr(case, case._testMethodName), "__wrapped__", None)
    lists = ("skip_return_code_checks", "special_return_code_checks")
    return any(test in getattr(case, name, ()) for name in lists)


def timeout_of(case: Case) -> tuple[float, bool]:
    """torch's limit for this test, and whether it was set for this test in particular."""
    module = sys.modules[_DISTRIBUTED]
    return module.get_timeout(case.id()), case._current_test_name() in module.TIMEOUT_OVERRIDE


def skip_reason(exit_code: object) -> str | None:
    skips = sys.modules[_DISTRIBUTED].TEST_SKIPS.values()
    return next((skip.message for skip in skips if skip.exit_code == exit_code), None)


def skips_pass() -> bool:
    """On Sandcastle, Meta's CI, torch reports a skip as a pass."""
    return bool(sys.modules[_UTILS].IS_SANDCASTLE)


def seed_as_torch_does() -> None:
    sys.modules[_UTILS].set_rng_seed()


def run_in_rank(
    cls: Any, rank: int, given: Arguments, pipe: object, run_test: Callable[[Case, str], None]
) -> None:
    """Call the class's `_run`, with this `run_test` in place of torch's.

    It is replaced on torch's class, as an override reaches it through `super()`.
    """

    def run_test_instead(case: Case, test_name: str, parent_pipe: object) -> None:
        run_test(case, test_name)

    reason = "it turns errors into exit codes"
    patch(multi_process_test_case(), "run_test", run_test_instead, reason=reason)
    reason = "it adds a second command to each error, one that runs the test on torch's launcher"
    patch(sys.modules[_UTILS], "PRINT_REPRO_ON_FAILURE", False, reason=reason, new=True)
    cls._run(rank, given.test_name, given.file_name, pipe, fake_pg=given.fake_pg)


def error_exit_code(case_or_class: Any) -> int:
    return int(case_or_class.TEST_ERROR_EXIT_CODE)


def skip_rest_of_class(cls: Any) -> None:
    """Do as `MultiProcContinuousTest` does after a failure, since its ranks have been killed."""
    base = getattr(sys.modules.get(_DISTRIBUTED), "MultiProcContinuousTest", ())
    if cls and issubclass(cls, base):
        cls.poison_pill = True


def destroy_nccl_group(case: Any) -> None:
    """Close NCCL's groups as torch's `run_test` does, which may raise or hang.

    Gloo's stay: closing one hangs up on the other ranks, which would then get the blame.
    """
    import torch.distributed as dist

    wanted = getattr(case, "destroy_pg_upon_exit", True)
    if wanted and dist.is_initialized() and dist.get_backend_config() == "cuda:nccl":
        dist.destroy_process_group()
