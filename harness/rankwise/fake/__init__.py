"""Thread ranks: a deterministic stand-in for gloo, with every rank in one interpreter.

Importing this package changes nothing. Making a `ThreadWorld` patches torch and the standard
library for the rest of the process's life.
"""

from rankwise.fake.scheduler import RankState
from rankwise.fake.world import ThreadWorld, prepare

__all__ = ["RankState", "ThreadWorld", "prepare"]
