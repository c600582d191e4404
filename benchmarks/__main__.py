"""Every benchmark, as `make bench` runs them."""

from itertools import chain

from benchmarks import embeddings, faults, harness, observing, params, scale, tensor
from benchmarks.table import show

if __name__ == "__main__":
    topics = harness, observing, params, tensor, embeddings
    show(chain.from_iterable(topic.rows() for topic in topics))
    for table in (scale, faults):
        print()
        table.main()
