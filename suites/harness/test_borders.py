"""Where the harness may change another library, and where it may use private names of one."""

import ast
import sys
from pathlib import Path

import pytest

import rankwise

HARNESS = Path(rankwise.__file__).parent
SOURCES = {str(path.relative_to(HARNESS)): path.read_text() for path in HARNESS.rglob("*.py")}

# The standard library's own: those of a named tuple, and one of a unittest case.
STANDARD = {"_asdict", "_fields", "_make", "_replace", "_testMethodName"}

# Functions that set attributes without `patch`, and why they may.
NOT_PATCHES = {
    "patching.py:patch": "the one way",
    "patching.py:Patch.undo": "the way back",
    "devices/sim/pending_exception.py:setting_aside": "its own handle on a C function",
    "devices/virtual/internals.py:reset_without_inductor": "fills a module of its own",
    "fake/internal_state.py:_CallersRegistry.__setattr__": "forwards to its own registries",
    "fake/internal_state.py:SuspendedTracing.__init__": "a swap at a handover",
    "fake/internal_state.py:SuspendedTracing.resume": "a swap at a handover",
    "fake/loggers.py:Loggers.enter": "a swap at a handover",
    "fake/loggers.py:Loggers.install.set_handlers": "stores what its property is assigned",
    "fake/patches.py:_lift_mock_dict": "a swap at a handover",
    "fake/patches.py:_put_attribute": "a swap at a handover",
    "fake/state.py:_python_generator.restore": "a swap at a handover",
    "fake/group.py:": "defines the methods of its own class",
    "launch/children/child_server.py:_ChildServer._become_child": "a public setting of tempfile",
    "launch/testcase.py:RankTestCase.__init_subclass__": "wraps the methods of its own subclass",
    "launch/testcase.py:_in_ranks_only": "marks its own function",
    "nccl/gloo.py:_launch_on_host_views.lower": "marks its own view",
    "plugin/once.py:once": "marks its own function",
    "plugin/adopt/launch.py:Inheritance.take_on": "a public setting of tempfile",
    "plugin/attach/follower.py:Follower.__init__": "sets options",
    "plugin/rank_process/clean.py:_Takeover.pytest_cmdline_main": "sets options",
    "plugin/pytest_internals.py:swap_assertion_hooks": "a swap at a handover",
}


def may_use_private_names(file):
    """The designated modules. `fake/patches.py` is the one for `unittest.mock`."""
    return Path(file).stem.endswith(("internals", "internal_state")) or file == "fake/patches.py"


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def root_of(node):
    """The name that `a.b[c].d` starts with, or None."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def is_call_of(node, *names):
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) in names


def imports(tree):
    """Each name that a module imports, the full path of what it stands for, and the statement."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.asname or alias.name.partition(".")[0], alias.name, node
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield alias.asname or alias.name, f"{node.module}.{alias.name}", node


def foreign_names(tree):
    """The names that stand for another library or a part of one, with that library's name."""
    libraries = {name: path.partition(".")[0] for name, path, _ in imports(tree)}
    libraries = {name: each for name, each in libraries.items() if each != "rankwise"}
    for node in ast.walk(tree):
        if not isinstance(node, ast.Assign | ast.AnnAssign):
            continue
        target = node.targets[0] if isinstance(node, ast.Assign) else node.target
        if not isinstance(target, ast.Name) or node.value is None:
            continue
        if root_of(node.value) in libraries:
            libraries[target.id] = libraries[root_of(node.value)]
        elif ast.unparse(node.value).startswith("importlib.import_module("):
            libraries[target.id] = "a library that is found by name"
    return libraries


def nodes_by_function(node, function=""):
    """Each node, with the dotted name of the class or function that holds it."""
    for child in ast.iter_child_nodes(node):
        yield child, function
        if isinstance(child, ast.FunctionDef | ast.ClassDef):
            yield from nodes_by_function(child, f"{function}.{child.name}".lstrip("."))
        else:
            yield from nodes_by_function(child, function)


def patches_in(source):
    """Each statement that may change another library, with the function that holds it."""
    tree = ast.parse(source)
    foreign = foreign_names(tree)
    for node, function in nodes_by_function(tree):
        writes = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        sets_attribute = writes and isinstance(node, ast.Attribute) and root_of(node) in foreign
        sets_vars = writes and isinstance(node, ast.Subscript) and is_call_of(node.value, "vars")
        # Extra attributes of a report are pytest's way to send data between processes.
        sets_by_name = is_call_of(node, "setattr", "delattr") and (
            ast.unparse(node.args[0]) not in ("self", "report")
        )
        if sets_attribute or sets_vars or sets_by_name:
            yield function, node


def own_names(source):
    """The names of a module's own functions, classes, variables and attributes."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            is_own_object = root_of(node) in ("self", "cls")
            if is_own_object or node.attr.startswith("_sim_"):
                yield node.attr


def private_names_in(source):
    """Each use of a private name that is neither the module's own nor the standard library's."""
    tree = ast.parse(source)
    foreign = foreign_names(tree)
    own = {*own_names(source), *STANDARD}
    for _, path, node in imports(tree):
        parts = path.split(".")
        if parts[0] not in sys.stdlib_module_names and any(map(is_private, parts)):
            yield node
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            holder, name = node.value, node.attr
        elif is_call_of(node, "getattr", "hasattr") and isinstance(node.args[1], ast.Constant):
            holder, name = node.args[0], node.args[1].value
        else:
            continue
        library = foreign.get(root_of(holder))
        if not is_private(name) or library in sys.stdlib_module_names:
            continue
        if library or not (name in own or ast.unparse(holder) == "self"):
            yield node


def test_every_patch_goes_through_one_function():
    found = {}
    for file, source in SOURCES.items():
        for function, node in patches_in(source):
            found[f"{file}:{function}"] = f"line {node.lineno}: {ast.unparse(node)}"

    stray = [f"{place} {text}" for place, text in found.items() if place not in NOT_PATCHES]
    assert not stray, "Use rankwise.patching.patch:\n" + "\n".join(stray)


def test_private_names_of_other_libraries_are_in_the_designated_modules():
    stray = [
        f"{file}:{node.lineno}: {ast.unparse(node)}"
        for file, source in SOURCES.items()
        if not may_use_private_names(file)
        for node in private_names_in(source)
    ]
    assert not stray, "Move these to the layer's internals module:\n" + "\n".join(stray)


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch.Tensor.add = f",
        "from torch import Tensor\nalias: Any = Tensor\nalias.add, x = f, 1",
        "fx = importlib.import_module('torch.fx')\nfx.Tracer = f",
        "vars(owner)['add'] = f",
        "setattr(owner, 'add', f)",
    ],
)
def test_a_patch_is_seen_however_it_is_written(source):
    assert len(list(patches_in(source))) == 1


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from _pytest.config import Config",
        "import torch\n_C = 1\ntorch._C",
        "item._request",
        "self.item._request",
        "getattr(item, '_request')",
    ],
)
def test_a_private_name_is_seen_however_it_is_written(source):
    assert len(list(private_names_in(source))) == 1
