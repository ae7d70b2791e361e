"""Ties a job to the donors that it began with, so that no output mixes two versions of one."""

from contextlib import suppress

import xxhash

from graft import __version__
from graft.core.errors import GraftError, InputError
from graft.core.output import Output
from graft.core.progress import warn
from graft.merge.plan import MergePlan
from graft.models.lookup import open_model
from graft.weights.writer import Writer

_MEND = "Put the earlier files back to keep the finished work. To merge the new ones, choose another folder."


def remembered_pins(output: Output) -> dict[str, str]:
    return output.record.get("remembered", {}).get("pins", {})


def pin(blueprint: MergePlan, writer: Writer, output: Output, has_work: bool) -> None:
    """Records the donors and the plan, or compares them with the record if there is work that rests on it."""
    donors = blueprint.donors
    if not has_work:
        output.forget()
    output.remember("pins", lambda: {name: donors.models[i].pinned for name, i in donors.index.items()})
    now = {model.pinned: model.weights.fingerprint for model in donors.models}
    _refuse_changes(output, output.remember("fingerprints", lambda: now), now)
    digest = _digest(blueprint, writer)
    if (version := output.remember("graft", lambda: __version__)) != __version__:
        warn(f"{output.path} was started by graft {version}, so its bytes may differ from those of a fresh merge.")
    if output.remember("plan", lambda: digest) != digest:
        cause = f"A donor's tokenizer or config has changed since {output.path} was started, or graft's layout has."
        raise InputError(cause, _MEND)


def check_pins(output: Output) -> None:
    """Opens the donors again. Those that are gone have not changed what was written."""
    before, now = output.record["remembered"]["fingerprints"], {}
    for pinned in before:
        with suppress(GraftError):
            now[pinned] = open_model(pinned).weights.fingerprint
    _refuse_changes(output, before, now)


def _refuse_changes(output: Output, before: dict[str, str], now: dict[str, str]) -> None:
    if changed := [pinned for pinned in now if now[pinned] != before.get(pinned)]:
        raise InputError(f"These donors have changed since {output.path} was started: {', '.join(changed)}.", _MEND)


def _digest(blueprint: MergePlan, writer: Writer) -> str:
    digest = xxhash.xxh3_128(b"".join(header for header, _ in writer.shards.values()))
    for plan in blueprint.plans:
        digest.update(repr(plan.given).encode())
        for source in plan.sources if plan.rearranged else ():
            digest.update(b"" if source.rows is None else source.rows.tobytes())
    return digest.hexdigest()
