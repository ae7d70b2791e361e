"""Turns the result of a check into an exit code."""

from graft.core.errors import CheckFailed
from graft.core.storage import Json


def require_passed_check(merge: Json) -> None:
    """Raises if a merge's result has a `check`, and failed it."""
    check = merge.get("check")
    if check and check["far_worse"]:
        raise CheckFailed(
            f"{merge['model']} is far worse than {check['first_input']}: {'; '.join(check['reasons'])}.",
            "Check that the models have one base, and try smaller weights. Merge again into another folder.",
        )
