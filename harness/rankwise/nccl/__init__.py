"""NCCL for virtual GPUs: a backend that refuses, accepts, orders and blocks as NCCL does.

Importing this package changes nothing in torch. `install()` does, for the life of the process.
"""

from rankwise.nccl.installation import install, use_threads

__all__ = ["install", "use_threads"]
