"""The `ingot` command of a pip install, which becomes the C program."""

import os
import signal
import sys

from ._files import PROGRAM, name_certificates


def main() -> None:
    name_certificates()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execv(PROGRAM, [str(PROGRAM), *sys.argv[1:]])


if __name__ == "__main__":
    main()
