"""Gives the one terminal to one rank's debugger at a time."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager

from rankwise.launch.clock import Clock
from rankwise.launch.crew import Crew
from rankwise.launch.output import from_rank
from rankwise.rank.messages import Answer, Prompt, Resumed

Terminal = Callable[[], AbstractContextManager[object]]  # makes sys.stdin and sys.stdout the user's

# A step may wait for a stopped rank in a way that no probe sees, such as through a file.
_SECONDS_FOR_A_STEP = 5.0


class Prompts:
    """The debuggers that are open in ranks, and which of them has the terminal."""

    def __init__(self, crew: Crew, terminal: Terminal, clock: Clock) -> None:
        self.quit = False
        self._crew, self._terminal, self._clock = crew, terminal, clock
        self._asking: dict[int, str] = {}  # each rank's output, up to its prompt
        self._stepping: list[int] = []  # ranks that have had an answer, and not yet let go
        self._answered_at = 0.0

    @property
    def active(self) -> bool:
        return bool(self._asking or self._stepping)

    def expect(self, rank: int) -> None:
        self._stepping.append(rank)
        self._answered_at = self._clock.monotonic()

    def hear(self, rank: int, message: Prompt | Resumed) -> None:
        if isinstance(message, Prompt):
            self._asking[rank] = message.text
            return
        self.forget(rank)
        if message.quit:
            self.quit = True
        with self._terminal():
            print(message.text, end="", flush=True)

    def say(self, rank: int, text: str) -> None:
        lines = "".join(f"\n{from_rank(rank, line)}" for line in text.splitlines())
        with self._terminal():
            print(lines, end=" ", flush=True)

    def forget(self, rank: int) -> None:
        self._asking.pop(rank, None)
        self._stepping = [each for each in self._stepping if each != rank]

    def serve(self, blocked: Collection[int]) -> None:
        """Answer a prompt. A rank keeps the terminal until it continues, or is `blocked`."""
        rank = self._owner(blocked)
        if rank is None or rank not in self._asking or self.quit:
            return
        output, newline, prompt = self._asking.pop(rank).rpartition("\n")
        with self._terminal():
            print(output, end=newline, flush=True)
            try:
                line = input(prompt) + "\n"
            except (EOFError, OSError):
                line = ""
                print()
        self.forget(rank)
        self.expect(rank)
        self._crew.tell(Answer(line), rank)

    def _owner(self, blocked: Collection[int]) -> int | None:
        """The rank that stepped last and may soon be back, or else the first that asked."""
        overdue = self._clock.monotonic() > self._answered_at + _SECONDS_FOR_A_STEP
        for rank in reversed(self._stepping):
            if rank in self._asking or not (overdue or rank in blocked):
                return rank
        return next(iter(self._asking), None)
