"""Average a bucket's whole gradients into shards, now or, under `no_sync`, later."""

from collections.abc import Callable, Sequence

import torch

from shardwise.params import deferred, tags
from shardwise.params.bucket import Bucket
from shardwise.params.offload import to_rest
from shardwise.params.packing import Packing
from shardwise.params.torch_private import after_backward, will_accumulate

Gradients = Sequence[torch.Tensor | None]


class Reducer:
    """Each decision here depends only on what all ranks share, so all make the same calls."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._packings: dict[tuple[int, ...], Packing] = {}
        self.deferring = 0  # how many `no_sync` blocks are open
        self.owed: set[int] = set()  # the parameters whose reduction was put off
        self.debtors: dict[Reducer, None] = {}  # shared by all that one `no_sync` covered

    def start(
        self,
        indices: tuple[int, ...],
        gradients: Gradients,
        sinks: Sequence[torch.autograd.graph.Node],
    ) -> Callable[[], Gradients]:
        """Take this rank's gradients of the indexed parameters. The result waits for the means.

        `sinks` are the nodes that would add those to `.grad`.
        """
        # Kept gradients are bound for `.grad`, so they may not mix with any that go elsewhere, as
        # those of `torch.autograd.grad` and `backward(inputs=...)` do.
        mixes = bool(self.deferring or self.owed) and all(map(will_accumulate, sinks))
        if mixes and self.deferring:
            self._defer(indices, gradients)
            return lambda: [None] * len(indices)
        if mixes:
            gradients = self._with_deferred(indices, gradients)
            self.owed.difference_update(indices)
        if not self.owed:
            self.debtors.pop(self, None)
        if self.debtors:
            # This backward may not reach every unit that the deferred ones did.
            after_backward(self._settle_debtors)
        return self._reduce(indices, gradients)

    def settle(self) -> None:
        """Reduce any gradients that `no_sync` put off, into `.grad`."""
        indices, self.owed = tuple(sorted(self.owed)), set()
        self.debtors.pop(self, None)
        if not indices:
            return
        means = self._reduce(indices, self._with_deferred(indices, [None] * len(indices)))()
        for index, mean in zip(indices, means, strict=True):
            parameter = self._bucket.parameters[index]
            if mean is not None:
                parameter.grad = mean if parameter.grad is None else parameter.grad.add_(mean)

    def _settle_debtors(self) -> None:
        for reducer in list(self.debtors):
            if not reducer.deferring:
                reducer.settle()

    def _defer(self, indices: tuple[int, ...], gradients: Gradients) -> None:
        self.owed.update(indices)
        self.debtors[self] = None
        for index, gradient in zip(indices, gradients, strict=True):
            if gradient is not None:
                deferred.keep(self._bucket.parameters[index], gradient)

    def _with_deferred(self, indices: tuple[int, ...], gradients: Gradients) -> Gradients:
        parameters, device = self._bucket.parameters, self._bucket.options.device
        return [
            add(gradient, deferred.take(parameters[index]), device)
            for index, gradient in zip(indices, gradients, strict=True)
        ]

    def _reduce(self, indices: tuple[int, ...], gradients: Gradients) -> Callable[[], Gradients]:
        options = self._bucket.options
        every_layout = self._bucket.layouts()
        layouts = [every_layout[index] for index in indices]
        if indices not in self._packings:
            self._packings[indices] = Packing(layouts, self._bucket.tag)
        packing = self._packings[indices]

        had_all = all(gradient is not None for gradient in gradients)
        dtype = options.reduce_dtype or self._bucket.compute_dtype
        packed = packing.pack_gradients(gradients, dtype, options.device)
        # Twins mostly have equal gradients. Their mean keeps them equal if dropout, say, differs.
        twins = layouts[0].twins
        ranks = len(options.ranks) * twins.size
        # A sum of float16 can overflow where its mean would not.
        divide_first = dtype == torch.float16
        pending = packing.reduce(packed.div_(ranks) if divide_first else packed)

        def finish() -> Gradients:
            reduced = options.replicas.sum_(pending.wait())
            self._bucket.tag.check(reduced[-tags.LENGTH :])
            reduced = twins.sum_(reduced).to(self._bucket.parameters[indices[0]].dtype)
            reduced = to_rest(reduced if divide_first else reduced.div_(ranks), options)
            shards = packing.gradient_shards(reduced)
            # Reading the flags makes the host wait for the device, so only a rank in doubt does.
            used = [True] * len(shards) if had_all else packing.used_anywhere(reduced)
            return [
                layout.at_rest(shard) if anywhere else None
                for shard, layout, anywhere in zip(shards, layouts, used, strict=True)
            ]

        return finish


def add(
    first: torch.Tensor | None, second: torch.Tensor | None, device: torch.device
) -> torch.Tensor | None:
    """The sum of two gradients that may be absent. `first` is on `device`."""
    if second is None:
        return first
    return second.to(device) if first is None else first + second.to(device)
