"""Every benchmark, as `make bench` runs them."""

from itertools import chain

from benchmarks import embeddings, faults, harness, params, tensor
from benchmarks.table import show

if __name__ == "__main__":
    show(chain.from_iterable(topic.rows() for topic in (harness, params, tensor, embeddings)))
    print()
    faults.main()
