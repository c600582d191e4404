"""What a unit does in one forward: fetch its parameters, install them, and tie off its outputs."""

import warnings
from typing import Any

import torch

from shardwise.params.backward import Backward, Collect, Gather, Output
from shardwise.params.nested import map_leaves
from shardwise.params.torch_private import in_transform


class Forward:
    """Made a unit ahead of its use where possible, as making it starts the gather."""

    def __init__(self, state: Backward) -> None:
        self.state = state
        state.full.prefetch()
        self._collect = self._collect_node() if torch.is_grad_enabled() else None
        self._tensors: list[torch.Tensor] = []
        self._token: torch.Tensor | None = None

    def wait(self) -> None:
        # A forward that is reused keeps its tensors, but a backward may have freed their memory.
        tensors = self.state.full.tensors()
        self._tensors = self._tensors or tensors

    def install(self, guest: object) -> None:
        self.state.in_forward = True
        self.state.bucket.install(guest, self._attached())

    def lend(self) -> list[torch.Tensor]:
        """Give the parameters to code outside the unit's own forward, until `end_loan`."""
        self.wait()
        self.state.lent = True
        return self._attached()

    def end_loan(self) -> None:
        """They stay whole for as long as a graph holds them."""
        self._warn_if_written()
        self.state.full.forget()

    def finish(self, output: Any, *, free: bool) -> tuple[Any, bool]:
        """Return the output to give the caller, and whether a backward can pass through it."""
        state = self.state
        state.in_forward = False
        self._warn_if_written()
        leaves: list[Any] = []

        def note(leaf: Any) -> Any:
            leaves.append(leaf)
            return leaf

        # A transform's outputs cannot be guarded, as our nodes are no part of what it transforms.
        if self._token is not None and not in_transform():
            map_leaves(note, output)
        tensors = {id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}
        # An object that we cannot look into may hold outputs that no `Output` will guard.
        state.lent |= any(id(leaf) not in tensors for leaf in leaves)
        guarded = {key for key, tensor in tensors.items() if tensor.requires_grad}
        if not guarded and state.trainable:
            # Other ranks may have used a parameter, and their reduction needs this rank too.
            guarded = {key for key, tensor in tensors.items() if tensor.is_floating_point()}
        if not guarded:
            state.lent = True
            state.full.forget()
            return output, False

        for key, tensor in tensors.items():
            if state.full.holds(tensor):
                tensor = tensor.clone()
            tensors[key] = Output.apply(state, self._token, tensor) if key in guarded else tensor
        if free and not state.lent:
            state.full.free()
        return map_leaves(lambda leaf: tensors.get(id(leaf), leaf), output), True

    def _warn_if_written(self) -> None:
        if self.state.full.was_written():
            warnings.warn(
                "A sharded module wrote to its parameters during forward. The write reached a "
                "temporary copy and is lost. Write inside summon_full_params instead.",
                stacklevel=1,
            )

    def _attached(self) -> list[torch.Tensor]:
        """The parameters, tied into the graph so that their gradients are reduced."""
        state = self.state
        if torch.is_grad_enabled() and self._token is None:
            collect = self._collect_node() if self._collect is None else self._collect
            trainable = [self._tensors[index] for index in state.trainable]
            self._token, *trainable = Gather.apply(state, collect, trainable)
            for index, tensor in zip(state.trainable, trainable, strict=True):
                self._tensors[index] = tensor
        return self._tensors

    def _collect_node(self) -> torch.Tensor:
        state = self.state
        if not state.trainable:
            return state.token().requires_grad_()
        shards = [state.bucket.parameters[index] for index in state.trainable]
        token: torch.Tensor = Collect.apply(state, *shards)
        if token.grad_fn is not None:
            state.sinks = [node for node, _ in token.grad_fn.next_functions if node is not None]
        return token
