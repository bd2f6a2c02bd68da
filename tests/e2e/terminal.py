"""A program on a pseudo-terminal."""

import fcntl
import os
import pty
import re
import select
import struct
import subprocess
import termios
import time

CTRL_C = "\x03"


class Terminal:
    """It is the program's controlling terminal, so typing Ctrl-C sends the signal."""

    def __init__(self, *args, env=None, columns=80):
        self.fd, child = pty.openpty()
        fcntl.ioctl(child, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], child)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, args)],
            env={**os.environ, "TERM": "xterm", **(env or {})},
            **streams,
        )
        os.close(child)
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)

    def type(self, text):
        os.write(self.fd, text.encode())

    def expect(self, pattern):
        deadline = time.monotonic() + 60
        while not (match := re.search(pattern.encode(), self.unread, re.DOTALL)):
            assert select.select([self.fd], [], [], max(deadline - time.monotonic(), 0))[0], self.unread[
                -500:
            ]
            try:
                self.unread += os.read(self.fd, 4096)
            except OSError:
                raise AssertionError(f"it ended after {self.unread[-500:]}") from None
        self.unread = self.unread[match.end() :]
        return match
