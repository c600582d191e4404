"""Runs one test at one rank count. Both come from the environment, and no shell sees them."""

import os
import re
import sys

from rankwise.backends import BACKENDS


def arguments(environment):
    test = environment.get("REPRODUCE_TEST", "").strip()
    ranks = environment.get("REPRODUCE_RANKS", "").strip()
    backend = environment.get("REPRODUCE_BACKEND") or "gloo"
    seed = environment.get("REPRODUCE_SEED") or "0"
    # pytest would take these for an option, or for a file of options.
    if not test or test.startswith(("-", "@")):
        sys.exit(f"REPRODUCE_TEST={test!r} is not a test. Give a path or a node id.")
    if not ranks.isdecimal():
        sys.exit(f"REPRODUCE_RANKS={ranks!r} is not a rank count. Give one number, such as 4.")
    # An id that was copied from a report names the backend and the size that it failed at.
    layout = rf"(?<=[\[-])({'|'.join(BACKENDS)})-\d+ranks"
    test = re.sub(layout, lambda _: f"{backend}-{ranks}ranks", test)
    return [test, f"--ranks={ranks}", f"--rank-backend={backend}", f"--rank-seed={seed}"]


if __name__ == "__main__":
    os.execv(
        sys.executable, [sys.executable, "-m", "pytest", *arguments(os.environ), *sys.argv[1:]]
    )
