"""`python -m rankwise` is the `rankwise` command."""

import os
import sys

if __name__ == "__main__":
    # -m has put it there. The script's modules must not hide those that torch is about to import.
    if sys.path[0] == os.getcwd() != os.path.dirname(os.path.dirname(__file__)):
        del sys.path[0]

    from rankwise.command import main

    sys.exit(main())
