"""What `ingot --help` and each command's --help say."""

import re
from functools import cache

from support import ingot

FLAG = r"(?<![\w-])--?[a-z][\w-]*"


@cache
def commands():
    """Each command's name, and its help."""
    names = re.findall(r"^  ([a-z]+) ", ingot("--help").stdout, re.MULTILINE)
    return {name: ingot(name, "--help").stdout for name in names}


def flags(name):
    rows = commands()[name].split("options:\n")[1].splitlines()
    return [
        flag for row in rows if row.startswith("  -") for flag in re.findall(FLAG, row[2:].split("  ")[0])
    ]
