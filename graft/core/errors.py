"""The errors that users see. Each gives a cause and a fix, and has an exit code."""

import errno
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from graft.core.redaction import redact


class GraftError(Exception):
    """An error with a `cause`, and with its fix in `mend`."""

    exit_code = 3

    def __init__(self, cause: str, mend: str) -> None:
        self.cause, self.mend = redact(cause), redact(mend)
        super().__init__(self.cause, self.mend)

    def __str__(self) -> str:
        return f"{self.cause}\n  fix: {self.mend}"


class InputError(GraftError):
    """The user's files or settings are wrong, so trying again cannot help."""

    exit_code = 2

    def joined(self) -> "InputError":
        """Returns one error for another message to quote. The `cause` of several is only their number."""
        return self


class JobError(GraftError):
    """The job failed while running. The same command resumes it."""

    @staticmethod
    def from_os_error(error: OSError) -> "JobError":
        cause = (
            "The disk is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "A file or network operation failed"
        )
        return JobError(f"{cause}: {error}.", "Fix that, then run the same command to resume.")


class RunDiverged(JobError):
    """Training has ruined the weights. The same settings would do so again."""


class TransientError(JobError):
    """A bucket or the Hub did not answer, and may later."""


class BadHardware(JobError):
    """A host's accelerators are missing, busy or faulty. The job may succeed on other hosts."""

    def __init__(self, cause: str, mend: str, addresses: Sequence[str] = ()) -> None:
        """`addresses` are those of the hosts at fault, if they are known."""
        super().__init__(cause, mend)
        self.addresses = list(addresses)


class Interrupted(JobError):
    """A signal or a lost node ended the job, through no fault of its own."""


class Stopped(Interrupted):
    """A person asked the job to stop. That is no error, but the job is not finished, so the exit code is not 0."""

    def __str__(self) -> str:
        return f"{self.cause} {self.mend}"


class DeadlineReached(Stopped):
    """The job stopped unfinished, because of its cluster file's `deadline`."""


class CheckFailed(GraftError):
    """The work is done, but its result did not pass a check."""

    exit_code = 1


def interruption_behind(error: BaseException | None) -> Interrupted | None:
    """Returns the interruption that the error is, or that was being handled when it was raised.

    SIGTERM raises one at any line, so code that catches every error of a library can mistake it for bad input.
    """
    while error is not None and not isinstance(error, Interrupted):
        error = error.__context__
    return error


def describe(error: GraftError) -> str:
    """Returns the text with which a command ends."""
    return str(error) if isinstance(error, Stopped) else f"error: {error}"


class InputErrors(InputError):
    """Several problems, reported together."""

    def __init__(self, errors: list[InputError]) -> None:
        super().__init__(f"{len(errors)} problems", "Fix each of them.")
        self.errors = errors
        self.args = (errors,)  # so that it survives pickling

    def joined(self) -> InputError:
        fixes = dict.fromkeys(error.mend for error in self.errors)
        return InputError(" ".join(error.cause for error in self.errors), " ".join(fixes))

    def __str__(self) -> str:
        return f"{self.cause}\n" + "\n".join(f"- {error}" for error in self.errors)


class Problems:
    """Gathers input errors, so that one run reports them all.

    with Problems() as problems:
        for file in files:
            with problems.checking():
                check(file)
    """

    def __init__(self) -> None:
        self.errors: dict[str, InputError] = {}

    def add(self, cause: str, fix: str) -> None:
        error = InputError(cause, fix)
        self.errors.setdefault(str(error), error)

    @contextmanager
    def checking(self, where: str = "") -> Iterator[None]:
        """Collects the input errors that the block raises, with `where` before each cause."""
        try:
            yield
        except InputError as raised:
            for error in raised.errors if isinstance(raised, InputErrors) else [raised]:
                self.add(f"{where}: {error.cause}" if where else error.cause, error.mend)

    def __enter__(self) -> "Problems":
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        if isinstance(raised, InputError):
            with self.checking():
                raise raised
        elif raised:
            return
        errors = list(self.errors.values())
        if errors:
            raise errors[0] if len(errors) == 1 else InputErrors(errors)
