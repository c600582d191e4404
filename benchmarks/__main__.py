"""Every benchmark, as `make bench` runs them."""

from itertools import chain

from benchmarks import (
    compare,
    embeddings,
    faults,
    harness,
    observing,
    params,
    scale,
    tensor,
    virtual_gpus,
)
from benchmarks.table import show

if __name__ == "__main__":
    topics = harness, observing, compare, params, tensor, embeddings, virtual_gpus
    show(chain.from_iterable(topic.rows() for topic in topics))
    for table in (scale, faults, compare, virtual_gpus):
        print()
        table.main()
