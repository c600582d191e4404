"""How often a supervisor reads.

Waking for each message would take a core from the ranks, so it rests between reads. Their sockets
hold what they send meanwhile, even if they crash.
"""

from rankwise.launch.clock import Clock
from rankwise.launch.crew import News
from rankwise.rank.messages import Layout
from rankwise.verdict.events import Entered

_BUSY = 64  # messages, after which it stops waking for each
_FLOODED = 200  # messages in one read, from which it reads on at once, lest a socket fill up
_SHORTEST_REST = 0.005
_LONGEST_REST = 0.025
_GROWTH = 1.04  # so slow that a longer rest delays the end of a run of calls by 4% at most


class Pace:
    """Rests grow for as long as processes send nothing but calls, as they do in a training loop."""

    def __init__(self, clock: Clock, layout: Layout) -> None:
        self.all_ranks_called = False  # by the latest read
        self._clock = clock
        self._layout = layout
        self._heard = 0
        self._seconds = 0.0

    def note(self, news: News) -> None:
        """Take what one read has brought."""
        self._heard += len(news)
        callers = [rank for rank, message in news if type(message) is Entered]
        self.all_ranks_called = len(set(callers)) == self._layout.size
        if self._heard <= _BUSY or not 0 < len(news) < _FLOODED:
            self._seconds = 0.0
        elif len(callers) < len(news) or self._layout.backend.shares_process:
            # Output and the handovers of thread ranks take more room than the news shows.
            self._seconds = _SHORTEST_REST
        else:
            self._seconds = min(max(self._seconds * _GROWTH, _SHORTEST_REST), _LONGEST_REST)

    def rest(self) -> None:
        if self._seconds:
            self._clock.sleep(self._seconds)
