"""The names of a model's modules and parameters, as they were before anything wrapped them."""

from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from rankwise.numerics import internals


def named_modules(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module under each of its names, outermost first. A wrapper has its content's name."""
    yield from _descend(module, "", ())


def named_parameters(
    modules: Iterable[tuple[str, nn.Module]],
) -> Iterator[tuple[str, nn.Parameter]]:
    """Each parameter of some named modules, under each of its names."""
    for name, owner in modules:
        for attribute, parameter in internals.own_parameters(owner):
            yield join(name, attribute), parameter


def unwrapped(module: nn.Module) -> nn.Module:
    for attribute, child in internals.children(module).items():
        if internals.is_wrapped(module, attribute):
            return unwrapped(child)
    return module


def first_names(named: Iterable[tuple[str, object]]) -> dict[str, str]:
    """For each name, the first name of the same object: tied weights have several."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(thing), name) for name, thing in named}


def join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent else child


def owner_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _descend(
    module: nn.Module, name: str, ancestors: Sequence[nn.Module]
) -> Iterator[tuple[str, nn.Module]]:
    if any(module is ancestor for ancestor in ancestors):
        return
    yield name, module
    for attribute, child in internals.children(module).items():
        inner = name if internals.is_wrapped(module, attribute) else join(name, attribute)
        yield from _descend(child, inner, (*ancestors, module))
