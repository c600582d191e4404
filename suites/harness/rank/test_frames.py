"""Reading the stack of a thread that is running."""

import gc
import sys
import threading

from rankwise.rank import frames


def test_no_collection_can_let_a_thread_move_while_its_stack_is_walked():
    arrived, done, interrupted = threading.Event(), threading.Event(), []

    def descend(depth):
        if depth:
            return descend(depth - 1)
        arrived.set()
        return done.wait()

    def note(phase, info):
        interrupted.append(sys._getframe(1).f_code.co_name)

    thread = threading.Thread(target=descend, args=(50,))
    thread.start()
    arrived.wait()
    thresholds = gc.get_threshold()
    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        steps = frames.snapshot()[thread.ident]
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
        done.set()
        thread.join()
    assert [code.co_name for code, _, _ in steps].count("descend") == 51
    assert interrupted and "outwards" not in interrupted
    assert gc.isenabled()
