"""Parses and formats byte counts, and parses counts of tokens."""

import re
from decimal import Decimal

_SIZE = re.compile(r"(\d{1,20}\.?\d*|\.\d+)\s*((?:[kmgt]i?)?)b?", re.IGNORECASE)
_COUNT = re.compile(r"(\d{1,20}\.?\d{0,20}|\.\d{1,20})\s*([kmbgt])", re.IGNORECASE)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_size(size: str | int) -> int:
    """Returns a size in bytes. `5GB` is 5 x 1000^3, `5GiB` is 5 x 1024^3, and a bare number counts bytes."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise ValueError(f"{size!r} is not a size such as 500MB or 2GiB")
    number, prefix = match.groups()
    return int(Decimal(number) * _UNITS[prefix.lower()])  # as a float, 4.1GB would be 4,099,999,999


def parse_count(count: object) -> object:
    """Turns `20B` or `1.5M` into a number, and leaves any other value alone."""
    if not (isinstance(count, str) and (match := _COUNT.fullmatch(count.strip()))):
        return count
    return int(Decimal(match[1]) * _UNITS[match[2].lower().replace("b", "g")])


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
