"""Gives a model another model's tokenizer, id for id."""

import json
from collections.abc import Sequence

import numpy as np

from graft.core.progress import warn
from graft.core.storage import Json, is_file
from graft.models.folder import Model
from graft.models.tokenizer.chat import read_templates
from graft.models.tokenizer.roles import ROLES, id_changes, renumbered, role_tokens
from graft.models.tokenizer.token_strings import shared_ids, token_bytes
from graft.tokenizer.base import Base
from graft.tokenizer.change import NEW, Change
from graft.tokenizer.surgery import GENERATION, Rewritten, tokenizer_files


def transplanted_rows(base: Base, theirs: Base, uses: np.ndarray, passages: Sequence[str]) -> Change:
    """A token that both have keeps its row. So do the start and the end of a text, whatever the donor calls them."""
    old, new = base.codec, theirs.codec
    kept = {new.bos: old.start, new.eos: old.eos} | shared_ids(new.backend, old.backend)
    source = np.array([kept.get(index, NEW) for index in range(new.size)])
    texts = token_bytes(new.backend) | {entry["id"]: text.encode() for text, entry in theirs.added.items()}
    sub_tokens = [base.sub_tokens(texts.get(index, b"")) for index in np.flatnonzero(source == NEW).tolist()]
    return Change(old, new, source, sub_tokens, uses, list(passages))


def transplanted_files(model: Model, donor: Model, theirs: Base, change: Change) -> Rewritten:
    """The donor's tokenizer and chat template, with the model's own settings in the donor's ids."""
    if read_templates(model) not in ({}, read_templates(donor)):
        warn(f"The chat template of {model.name} goes with its tokenizer. The result has the donor's, or none.")
    new, source = change.new, change.source.tolist()
    moved = {old: index for index, old in enumerate(source)}
    roles = role_tokens(donor, new.backend.id_to_token)
    ids: Json = {f"{role}_token_id": theirs.vocabulary.get(roles.get(role, "")) for role in ROLES}
    files = tokenizer_files(donor, theirs, []).files
    files.pop(GENERATION, None)
    if is_file(model.file(GENERATION)):
        stops = {"eos_token_id": [new.eos, *sorted(new.stop_ids - {new.eos})]}
        files[GENERATION] = json.dumps(renumbered(model.json(GENERATION), moved.get) | ids | stops, indent=2).encode()
    return Rewritten(files, id_changes(model.raw_config, moved.get) | ids)
