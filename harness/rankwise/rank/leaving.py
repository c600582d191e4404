"""How a rank ends once its part in a dying job is over."""

import threading
from time import sleep

from rankwise.rank import frames
from rankwise.rank.idle_threads import may_make_calls


def await_threads() -> None:
    """As an interpreter does before it exits: a handler may have left a save to another thread."""
    while True:
        stacks = frames.snapshot()
        others = set(threading.enumerate()) - {threading.main_thread()}
        joined = [thread.ident or 0 for thread in others if not thread.daemon]
        if not any(may_make_calls(stacks[ident]) for ident in joined if ident in stacks):
            return
        sleep(0.01)
