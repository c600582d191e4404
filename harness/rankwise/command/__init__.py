"""The `rankwise` command: a script at several rank counts, with no test written."""

import os
import sys

from rankwise.command import arguments
from rankwise.launch.settings import SettingError

_INTERRUPTED = 130


def main() -> int:
    """Returns 0 if every rank count passed, 1 if one failed, and 2 for bad usage."""
    parser = arguments.make_parser()
    asked = arguments.parse(parser, sys.argv[1:])
    try:
        from rankwise.command.rank_counts import RankCounts  # `--help` need not wait for it

        try:
            counts = RankCounts(asked)
        except (SettingError, FileNotFoundError, ModuleNotFoundError) as error:
            parser.error(str(error))
        return counts.run()
    except KeyboardInterrupt as stop:
        print(
            "\nrankwise: interrupted", *getattr(stop, "__notes__", ()), sep="\n\n", file=sys.stderr
        )
        return _INTERRUPTED
    except BrokenPipeError:  # as under `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
