"""A parser of sizes such as 5GB and 512MiB."""

import re

from lowroll.errors import LowrollError

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(i?))?B?", re.IGNORECASE)


def parse_bytes(size: str, option: str) -> int:
    """Convert a size to bytes. An error names the `option` that it was given for."""
    if not (match := _SIZE.fullmatch(size.strip())):
        raise LowrollError(f"{option} must be a size such as 5GB or 512MiB, not {size!r}.")
    number, prefix, binary = match.groups("")
    power = "KMGT".index(prefix.upper()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)
