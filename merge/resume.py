"""Ties a merge to the inputs that it began with, so that no output mixes two versions of a model.

The job record remembers `pins` (the model that each reference meant), `fingerprints` (of each such model), `plan` (a
digest of the output's layout) and `graft` (the version that started the merge).
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import compress
from typing import Any

import xxhash

from graft import __version__
from graft.core.errors import GraftError, InputError
from graft.core.fingerprint import Change, require_unchanged
from graft.core.output import Output
from graft.core.progress import note, warn
from graft.core.storage import Json, is_folder
from graft.merge.config import MergeConfig
from graft.merge.engine.state import MergeState
from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.inputs import OPENED_AT_ONCE, Inputs
from graft.merge.plan import MergePlan
from graft.models.fingerprint import compare_model, fingerprint_model
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.output import ModelOutput
from graft.weights.hub.snapshot import is_hub_id
from graft.weights.writer import Writer


def remembered_pins(output: Output) -> dict[str, str]:
    """Returns the Hub commit that each reference meant in an earlier attempt. A path is always looked up again."""
    pins = {}
    for reference, pinned in output.remembered.get("pins", {}).items():
        parts, pinned_parts = reference.split("+"), pinned.split("+")
        if len(parts) == len(pinned_parts) and any(map(is_hub_id, pinned_parts)):
            pairs = zip(parts, pinned_parts, strict=True)
            pins[reference] = "+".join(pin if is_hub_id(pin) else part for part, pin in pairs)
    return pins


def start_or_resume(plan: MergePlan, writer: Writer, output: Output) -> MergeState:
    """Returns the finished work that can be kept, and records the inputs. Refuses inputs that have changed."""
    inputs = plan.inputs
    state = MergeState(output.private, len(inputs.models))
    if state.done and not writer.can_resume():
        note(f"Weights that were written to {output.path} are gone, so the merge starts again.")
        state.clear()

    with ThreadPoolExecutor(OPENED_AT_ONCE) as pool:
        fingerprints = list(pool.map(fingerprint_model, inputs.models))
    digest = _plan_digest(plan, writer)
    if state.done:
        stored = _stored_fingerprints(output, list(inputs.index))
        changes = {
            name: compare_model(stored[name], fingerprints[i], inputs.models[i]) for name, i in inputs.index.items()
        }
        require_unchanged(changes, output.path)
        _check_plan(output, digest)
        note(f"Resuming: {len(state.done):,} of {len(plan.tensors):,} tensors are done.")
    else:
        output.forget()

    current = {model.pinned: now.to_json() for model, now in zip(inputs.models, fingerprints, strict=True)}
    output.replace("fingerprints", current)
    output.replace("pins", {name: inputs.models[i].pinned for name, i in inputs.index.items()})
    output.replace("plan", digest)
    output.remember("graft", lambda: __version__)
    return state


def check_unchanged_while_merging(inputs: Inputs, output: Output) -> None:
    """Refuses to finish a merge if an input may have been written to since this attempt began."""

    stored = output.remembered["fingerprints"]

    def has_changed(model: Model) -> bool:
        if model.snapshot:
            return False
        try:
            return _change(model.pinned, stored[model.pinned]) is not Change.SAME
        except InputError:  # it is half written, unless it is gone
            return is_folder(model.folder)

    with ThreadPoolExecutor(OPENED_AT_ONCE) as pool:
        changed = list(compress(inputs.names, pool.map(has_changed, inputs.models)))
    if changed:
        raise InputError(
            f"These models have changed while they were merged into {output.path}: {', '.join(changed)}.",
            "Wait until nothing writes to them. Then run the merge again, or choose another folder.",
        )


def check_finished_merge(config: MergeConfig, output: ModelOutput) -> None:
    """Refuses to present a finished merge as the result for inputs that have changed since."""
    output.check_inputs()
    pins, changes = remembered_pins(output), {}
    for reference, stored in _stored_fingerprints(output, config.references()).items():
        with suppress(GraftError):  # one that is gone has not changed what was written
            changes[reference] = _change(pins.get(reference, reference), stored)
    require_unchanged(changes, output.path)


def _change(reference: str, stored: Any) -> Change:
    model = open_model(reference)
    return compare_model(stored, fingerprint_model(model), model)


def _stored_fingerprints(output: Output, references: list[str]) -> Json:
    """Returns each reference's fingerprint. One that names its model by a new path is found by its place."""
    pins = output.remembered["pins"]
    by_place = dict(zip(references, pins.values(), strict=False))
    return {name: output.remembered["fingerprints"].get(pins.get(name) or by_place.get(name)) for name in references}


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
        for source in tensor.sources if tensor.indexed_by_token else ():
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
