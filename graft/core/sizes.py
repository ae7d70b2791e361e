"""Parses and formats byte counts."""

import re
from decimal import Decimal

_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*((?:[kmgt]i?)?)b?", re.IGNORECASE)


def parse_size(size: str | int) -> int:
    """Returns a size in bytes. `5GB` is 5 x 1000^3, `5GiB` is 5 x 1024^3, and a bare number counts bytes."""
    from pydantic import ByteSize, TypeAdapter

    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise ValueError(f"{size!r} is not a size such as 500MB or 2GiB")
    number, prefix = match.groups()
    # ByteSize gets only the unit: it would read "1,5GB" as 1 byte, and "4.1GB" as 4,099,999,999.
    return int(Decimal(number) * TypeAdapter(ByteSize).validate_python(f"1{prefix}b"))


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"
