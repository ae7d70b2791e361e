"""Turns a job's events into its log, and into the figures that `graft status` shows."""

import re
import time

from graft.core.progress import Event, Message, Position, Restart
from graft.core.storage import Json
from graft.core.terminal import Display, Lines
from graft.launch.control.log import Line, LogWriter
from graft.pipeline.recipes.events import StageBegins


class Tally:
    """Time is useful while some bar is getting further than it has ever been, in this attempt or an earlier one."""

    def __init__(self, log: LogWriter) -> None:
        self._log, self._bars = log, Display(Lines(lambda text: log.add(Line(text))))
        self._open: list[str] = []
        self._moved = self._began = time.monotonic()
        self._earlier_seconds = 0.0
        self._warming_up = False
        self._figures: Json = {"stage": None, "restarts": 0, "useful_seconds": 0.0, "furthest": {}}

    def take_over(self, earlier: Json, launched: float) -> None:
        """Counts on from an earlier driver's facts. Time between launches is nobody's; time in a queue is ours."""
        cut_short = bool(earlier) and earlier.get("outcome", {}).get("state") != "finished"
        self._figures = {key: earlier[key] for key in ("step", "steps", "loss") if key in earlier} | self._figures
        self._figures["restarts"] += earlier.get("restarts", 0) + cut_short
        self._figures["useful_seconds"] += earlier.get("useful_seconds", 0)
        self._figures["furthest"] = earlier.get("furthest", {})
        self._earlier_seconds, self._began = seconds_so_far(earlier, launched), time.monotonic()

    def figures(self) -> Json:
        seconds = self._earlier_seconds + time.monotonic() - self._began
        return self._figures | {"furthest": dict(self._figures["furthest"]), "seconds": seconds}

    def hear(self, event: Event) -> None:
        if isinstance(event, Position):
            self._bars.show(event)
            self._count_time(event)
            self._place(event)
        elif isinstance(event, Message):
            self._log.add(Line(event.text, "warning" if event.warning else "note"))
        if isinstance(event, Restart):
            self._figures["restarts"] += 1
        elif isinstance(event, StageBegins):
            self._figures |= {"stage": event.name, "position": None}

    def _count_time(self, position: Position) -> None:
        furthest, key = self._figures["furthest"], f"{self._figures['stage']}/{position.label}"
        now = time.monotonic()
        if position.label not in self._open:
            self._open.append(position.label)
            self._warming_up = position.unit == "steps"  # the first step compiles
        elif not position.closed:
            if position.done > furthest.get(key, 0):
                furthest[key] = position.done
                self._figures["useful_seconds"] += 0 if self._warming_up else now - self._moved
            self._warming_up = False
        elif position.done >= position.total:  # a later bar of this name is other work
            furthest.pop(key, None)
        if not position.closed:
            self._moved = now

    def _place(self, position: Position) -> None:
        if position.label == self._open[0]:  # the others are parts of it
            where = {key: getattr(position, key) for key in ("label", "done", "total", "unit")}
            self._figures["position"] = where | {"eta_seconds": self._bars.seconds_left(position.label)}
        if position.unit == "steps":
            self._figures |= {"step": int(position.done), "steps": int(position.total)}
            if loss := re.match(r"loss ([\d.]+)", position.detail):
                self._figures["loss"] = float(loss[1])
        if position.closed:
            self._open.remove(position.label)


def seconds_so_far(facts: Json, launched: float) -> float:
    """A driver's time, and the time since it last wrote, or since a later launch."""
    return facts.get("seconds", 0) + max(0, time.time() - max(facts.get("updated", 0), launched))
