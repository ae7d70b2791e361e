"""Ties a merge to the inputs that it began with, so that no output mixes two versions of a model.

The job record remembers `pins` (the model that each reference meant), `fingerprints` (of each such model), `plan` (a
digest of the output's layout) and `graft` (the version that started the merge).
"""

import os
from collections.abc import Iterator
from contextlib import suppress

import xxhash

from graft import __version__
from graft.core.errors import GraftError, InputError
from graft.core.fingerprint import Change, can_keep_work
from graft.core.output import Output
from graft.core.progress import note, warn
from graft.merge.engine.state import MergeState
from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.plan import MergePlan
from graft.models.fingerprint import compare_model, fingerprint_model
from graft.models.lookup import open_model
from graft.weights.writer import Writer


def remembered_pins(output: Output) -> dict[str, str]:
    """Returns the model that each reference meant in an earlier attempt. A folder that has moved is looked up again."""

    def has_moved(pinned: str) -> bool:
        return os.path.isabs(pinned) and not (os.path.exists(pinned) or os.path.exists(pinned.partition("+")[0]))

    return {name: pinned for name, pinned in output.remembered.get("pins", {}).items() if not has_moved(pinned)}


def start_or_resume(plan: MergePlan, writer: Writer, output: Output) -> MergeState:
    """Returns the finished work that can be kept, and records the inputs. Refuses inputs that have changed."""
    inputs = plan.inputs
    state = MergeState(output.private, len(inputs.models))
    if state.done and not writer.can_resume():
        warn(f"Weights that were written to {output.path} are gone, so the merge starts again.")
        state.clear()

    fingerprints, digest = [fingerprint_model(model) for model in inputs.models], _plan_digest(plan, writer)
    if state.done:
        stored = {name: output.remembered["fingerprints"][pinned] for name, pinned in output.remembered["pins"].items()}
        changes = {
            name: compare_model(stored[name], fingerprints[i], inputs.models[i]) for name, i in inputs.index.items()
        }
        if not can_keep_work(changes, output.path, finished=False):
            state.clear()
    if state.done:
        _check_plan(output, digest)
        note(f"Resuming: {len(state.done):,} of {len(plan.tensors):,} tensors are done.")
    else:
        output.forget()

    current = {model.pinned: now.to_json() for model, now in zip(inputs.models, fingerprints, strict=True)}
    output.replace("fingerprints", output.remembered.get("fingerprints", {}) | current)
    output.replace("pins", {name: inputs.models[i].pinned for name, i in inputs.index.items()})
    output.replace("plan", digest)
    output.remember("graft", lambda: __version__)
    return state


def check_unchanged_while_merging(output: Output) -> None:
    """Refuses to finish a merge if an input may have been written to since this attempt began."""
    if changed := [pinned for pinned, change in _changes(output) if change is not Change.SAME]:
        raise InputError(
            f"These models have changed while they were merged into {output.path}: {', '.join(changed)}.",
            "Wait until nothing writes to them. Then run the merge again, or choose another folder.",
        )


def check_finished_merge(output: Output) -> None:
    """Refuses to present a finished merge as the result for inputs that have changed since."""
    can_keep_work(dict(_changes(output)), output.path, finished=True)


def _changes(output: Output) -> Iterator[tuple[str, Change]]:
    """Opens the inputs again and compares them with the record. One that is gone has not changed what was written."""
    for pinned in dict.fromkeys(output.remembered["pins"].values()):
        with suppress(GraftError):
            model = open_model(pinned)
            yield pinned, compare_model(output.remembered["fingerprints"][pinned], fingerprint_model(model), model)


def _check_plan(output: Output, digest: str) -> None:
    if output.remembered["graft"] != __version__:
        version = output.remembered["graft"]
        warn(f"{output.path} was started by graft {version}, so its bytes may differ from those of a fresh merge.")
    if output.remembered["plan"] != digest:
        raise InputError(
            f"An input's tokenizer or config has changed since {output.path} was started, or graft's layout has.",
            "Put the earlier files back to keep the finished work. To merge the new ones, choose another folder.",
        )


def _plan_digest(plan: MergePlan, writer: Writer) -> str:
    """Hashes the output's headers and where each embedding comes from. Records hold it, so it must not change."""
    digest = xxhash.xxh3_128(b"".join(header for header, _ in writer.shards.values()))
    for tensor in plan.tensors:
        digest.update(_overrides_as_stored(tensor).encode())
        for source in tensor.sources:
            if source.token_ids is not None:
                digest.update(source.token_ids.tobytes())
    return digest.hexdigest()


def _overrides_as_stored(tensor: TensorPlan) -> str:
    """Spells the overrides as the digest's format requires, whatever the code's names are."""
    entries = (
        f"{token_id}: GivenRow(donor={each.model}, tensor={each.tensor!r}, row={each.token_id}, force={each.force})"
        for token_id, each in tensor.overrides.items()
    )
    return "{" + ", ".join(entries) + "}"
