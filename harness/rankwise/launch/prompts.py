"""Gives the one terminal to one rank's debugger at a time."""

import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext

from rankwise.launch.crew import Crew
from rankwise.rank.messages import Answer, Prompt, Resumed

Terminal = Callable[[], AbstractContextManager[object]]  # makes sys.stdin and sys.stdout the user's

# A step may wait for a stopped rank in a way that no probe sees, such as through a file.
_SECONDS_FOR_A_STEP = 5.0


class Prompts:
    def __init__(self, crew: Crew, terminal: Terminal = nullcontext) -> None:
        self.quit = False
        self._crew, self._terminal = crew, terminal
        self._asking: dict[int, str] = {}
        self._stepping: list[int] = []  # ranks that have had an answer, and not yet let go
        self._answered_at = 0.0

    @property
    def active(self) -> bool:
        return bool(self._asking or self._stepping)

    def expect(self, rank: int) -> None:
        self._stepping.append(rank)
        self._answered_at = time.monotonic()

    def hear(self, rank: int, message: Prompt | Resumed) -> None:
        if isinstance(message, Prompt):
            self._asking[rank] = message.text
            return
        self.forget(rank)
        self.quit |= message.quit
        with self._terminal():
            print(message.text, end="", flush=True)

    def say(self, rank: int, text: str) -> None:
        with self._terminal():
            print(
                "".join(f"\n[rank {rank}] {line}" for line in text.splitlines()),
                end=" ",
                flush=True,
            )

    def forget(self, rank: int) -> None:
        self._asking.pop(rank, None)
        self._stepping = [each for each in self._stepping if each != rank]

    def serve(self, blocked: Collection[int]) -> None:
        """Answer a prompt. A rank keeps the terminal until it continues, or is `blocked`."""
        if time.monotonic() > self._answered_at + _SECONDS_FOR_A_STEP:
            blocked = self._stepping
        owners = [r for r in reversed(self._stepping) if r in self._asking or r not in blocked]
        rank = next(iter(owners or self._asking), None)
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
