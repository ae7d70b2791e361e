"""The controller's request that a driver save and end, so that the next one can start on other nodes."""

from upath import UPath

from graft.core.output import PRIVATE
from graft.core.records import RecordFormat

_REQUEST = RecordFormat("restart request")


def request_restart(out: UPath, attempt: int, reason: str) -> None:
    """Asks the driver of this attempt to end as RESIZED. Training first saves, after its current step."""
    _REQUEST.write(out / PRIVATE / "restart.json", {"attempt": attempt, "reason": reason})


def restart_reason(out: UPath, attempt: int) -> str | None:
    """Returns why the driver of this attempt should end, or None if it should go on."""
    request = _REQUEST.read(out / PRIVATE / "restart.json")
    return request["reason"] if request.get("attempt") == attempt else None
