"""pdb in a rank, with the supervisor's terminal for its console."""

import pdb
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import IO, cast

from rankwise.rank.frames import Origin, origin
from rankwise.rank.messages import Message, Prompt, Resumed


class _Console:
    """The file that pdb reads and writes."""

    def __init__(self, send: Callable[[Message], None], read_line: Callable[[], str]) -> None:
        self._send = send
        self._read_line = read_line
        self._written: list[str] = []

    def write(self, text: str) -> int:
        self._written.append(text)
        return len(text)

    def flush(self) -> None:
        """Output waits for the next prompt, so that two ranks never mix theirs."""

    def readline(self) -> str:
        self._send(Prompt(self._take()))
        return self._read_line()

    def let_go(self, quit: bool) -> None:
        self._send(Resumed(self._take(), quit))

    def _take(self) -> str:
        text = "".join(self._written)
        self._written.clear()
        return text


class Debugger(pdb.Pdb):
    """A pdb whose prompts and answers are messages."""

    def __init__(
        self, rank: int, send: Callable[[Message], None], read_line: Callable[[], str]
    ) -> None:
        self._console = _Console(send, read_line)
        stream = cast(IO[str], self._console)
        super().__init__(stdin=stream, stdout=stream, nosigint=True)
        self.prompt = f"(Pdb rank {rank}) "

    def stop_at_caller(self, *, header: str | None = None) -> None:
        if header:
            self.message(header)
        # No generator here: pdb would stop in it as it is closed.
        frame = sys._getframe()
        while origin(frame.f_code.co_filename) in (Origin.OURS, Origin.ENTRY) and frame.f_back:
            frame = frame.f_back
        self.set_trace(frame)

    def inspect(self, where: TracebackType | FrameType | None) -> None:
        """Open a prompt on a rank that has failed, or that is blocked on another thread."""
        self.reset()
        if isinstance(where, TracebackType):
            self.interaction(None, where)
        elif where is not None:
            self.interaction(where, None)
        self._console.let_go(self.quitting)

    def get_stack(
        self, f: FrameType | None, t: TracebackType | None
    ) -> tuple[list[tuple[FrameType, int]], int]:
        """Start in the innermost frame that is the user's, not in torch's or the harness's."""
        stack, index = super().get_stack(f, t)
        if self.botframe is None:
            for position, (frame, _) in enumerate(stack):
                hidden = frame.f_locals.get("__tracebackhide__")
                if origin(frame.f_code.co_filename) is Origin.USER and not hidden:
                    index = position
        return stack, index

    def set_continue(self) -> None:
        super().set_continue()
        if self.botframe is not None:  # else it is a post-mortem, which `inspect` ends
            self._console.let_go(quit=False)

    def set_quit(self) -> None:
        live = self.botframe is not None
        super().set_quit()
        if live:
            # Without a terminal, input just ends, and the rank goes on to fail with BdbQuit.
            self._console.let_go(quit=self.lastcmd in ("q", "quit", "exit"))
