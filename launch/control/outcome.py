"""How a job or one attempt ended, in a form that can be stored."""

from dataclasses import dataclass, field
from typing import Literal

from graft.core.errors import GraftError, InputError, InputErrors, Interrupted, JobError, TransientError
from graft.core.storage import Json
from graft.launch.failures import RESUME


@dataclass(frozen=True)
class Outcome:
    state: Literal["finished", "refused", "failed", "stopped", "interrupted", "crashed"]
    problems: list[list[str]] = field(default_factory=list)  # each a cause and a mend
    result: Json = field(default_factory=dict)

    @classmethod
    def of(cls, error: BaseException) -> "Outcome":
        if isinstance(error, KeyboardInterrupt):
            return cls("stopped", [["The job was stopped by Ctrl-C.", RESUME]])
        if isinstance(error, OSError):
            return cls.of(JobError.from_os_error(error))
        if not isinstance(error, GraftError):
            return cls("crashed", [[f"graft raised {error!r}.", RESUME]])
        problems = [[each.cause, each.mend] for each in (error.errors if isinstance(error, InputErrors) else [error])]
        if isinstance(error, InputError):
            return cls("refused", problems)
        if isinstance(error, TransientError):  # another attempt may get through
            return cls("crashed", problems)
        return cls("interrupted" if isinstance(error, Interrupted) else "failed", problems)

    @classmethod
    def recorded(cls, facts: Json) -> "Outcome | None":
        return cls(**facts["outcome"]) if facts.get("outcome") else None

    @property
    def error(self) -> GraftError | None:
        if not self.problems:
            return None
        if self.state != "refused":
            return JobError(*self.problems[0])
        errors = [InputError(*problem) for problem in self.problems]
        return InputErrors(errors) if len(errors) > 1 else errors[0]


STOPPED = Outcome("stopped", [["The job was stopped by `graft stop`.", RESUME]])
CANNOT_START = "The driver cannot start"  # in its last output, this is a refusal that it could not store
