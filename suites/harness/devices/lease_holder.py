"""A program that leases GPUs by name, and says on its output how far it has got.

Usage: lease_holder.py FOLDER NAMES COUNT exclusive|shared. It then obeys one command a line.
"""

import os
import signal
import sys
import time
from pathlib import Path

from rankwise.devices.gpus import Gpu
from rankwise.devices.leases import lease


def say(*words):
    print(*words, flush=True)


def announce_first_wait():
    """A request sleeps only once it is first in line and has found too few GPUs free."""
    sleep = time.sleep

    def announce(seconds):
        time.sleep = sleep
        say("waiting")

    time.sleep = announce


def main(folder, names, count, mode):
    gpus = [Gpu(index, name) for index, name in enumerate(names)]

    def request():
        return lease(gpus, int(count), exclusive=mode == "exclusive", directory=folder)

    # A shell starts its background jobs with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    held = None
    while command := sys.stdin.readline().strip():
        if command == "lease":
            announce_first_wait()
            try:
                held = request()
                say("holding", "".join(gpu.name for gpu in held.gpus))
            except KeyboardInterrupt:
                say("interrupted")
        elif command == "release":
            held.release()
            say("released")
        elif command == "fork":
            if os.fork() == 0:
                held.release()
                say(os.getpid())
                signal.pause()
                os._exit(0)
        elif command == "churn":
            for _ in range(20):
                with request() as held:
                    # Making a file that exists fails, so two holders of one GPU cannot both pass.
                    marks = [Path(folder, f"{gpu.name}.busy") for gpu in held.gpus]
                    for mark in marks:
                        mark.touch(exist_ok=False)
                    os.sched_yield()
                    for mark in marks:
                        mark.unlink()
            say("done")


if __name__ == "__main__":
    main(*sys.argv[1:])
