"""The supervisor's ends of one rank process's socket and pipes."""

import os
import selectors
from typing import Literal

from rankwise.launch.crew import News
from rankwise.rank.channel import Channel, room_to_read
from rankwise.rank.frames import stack_in_dump
from rankwise.rank.messages import Aside, Printed, Turn
from rankwise.rank.stdio import TURN_PREFIX, TURN_RANK
from rankwise.verdict.events import Exited, Stack, Status

Source = Literal["messages", "stdout", "stderr", "stacks"]
PIPES: tuple[Source, ...] = ("stdout", "stderr", "stacks")

NOT_STARTED = -1
_MOST_DUMP = 1 << 18
_MORE_THAN_A_PIPE = 1 << 20  # so that no read cuts a marker in two


class Connection:
    """Turns what a rank process sends into news, each with the rank that it came from."""

    def __init__(self, ranks: range, channel: Channel, takes_turns: bool) -> None:
        self.ranks, self.channel = ranks, channel
        self.pipes: dict[Source, int] = {}
        self.serial = NOT_STARTED  # by which the template knows the process
        self.exited = False
        self._takes_turns = takes_turns
        # Thread ranks share each source, and mark in it whose turn it is.
        self._speakers: dict[Source, int] = dict.fromkeys(("messages", *PIPES), ranks[0])
        self._dump = b""  # what faulthandler has written
        self._dump_wanted = False
        self._room = room_to_read(_MORE_THAN_A_PIPE)

    def read(self, source: Source, news: News) -> bool:
        """Add what one read brings. Returns False once the source has closed."""
        if source == "messages":
            self._read_messages(news)
            return not self.channel.closed
        try:
            data = self._room[: os.readv(self.pipes[source], [self._room])]
        except BlockingIOError:
            return True
        if source == "stacks":
            self._dump = (self._dump + data)[-_MOST_DUMP:]
        else:
            self._add_output(source, data, news)
        return bool(data)

    def expect_dump(self) -> None:
        self._dump_wanted, self._dump = True, b""

    def report_dump(self, news: News) -> None:
        """Once the dump that was expected is whole, add it as the status of the running rank."""
        if not (self._dump_wanted and self._dump) or self._is_dumping():
            return
        self._dump_wanted = False
        running = Status((), True, self._take_stack())
        starved = Status((), True, (), starved=True)
        for rank in self.ranks:
            news.append((rank, running if rank == self._speakers["messages"] else starved))

    def report_exit(self, how: str, news: News) -> None:
        for _ in range(4):  # a socket holds more than one read
            self.read("messages", news)
        for source in self.pipes:
            self.read(source, news)
        self.exited = True
        exited = Exited(how, self._take_stack(), everyone=self._takes_turns)
        news.append((self._speakers["messages"], exited))

    def close(self) -> None:
        self.channel.socket.close()
        for fd in self.pipes.values():
            os.close(fd)

    def _read_messages(self, news: News) -> None:
        rank = self._speakers["messages"]
        for message in self.channel.read():
            if type(message) is Turn:
                rank = message.rank
            elif type(message) is Aside:
                news.append(message)
            else:
                news.append((rank, message))
        self._speakers["messages"] = rank

    def _add_output(self, source: Source, data: bytes, news: News) -> None:
        unmarked, *marked = data.split(TURN_PREFIX) if self._takes_turns else [data]
        pieces = [(self._speakers[source], unmarked)]
        pieces += [(TURN_RANK.unpack_from(each)[0], each[TURN_RANK.size :]) for each in marked]
        self._speakers[source] = pieces[-1][0]
        news += [(rank, Printed(source, text)) for rank, text in pieces if text]

    def _is_dumping(self) -> bool:
        """faulthandler writes a word at a time, so it gets a moment to go on."""
        with selectors.PollSelector() as selector:
            selector.register(self.pipes["stacks"], selectors.EVENT_READ)
            return bool(selector.select(0.05))

    def _take_stack(self) -> Stack:
        dump, self._dump = self._dump, b""
        return stack_in_dump(dump.decode(errors="replace"))
