"""The records that an expansion leaves in a model's folder: which token ids are new, and what the others were."""

import json
from collections.abc import Sequence

from graft.core.errors import InputError
from graft.core.records import RecordFormat
from graft.models.folder import Model
from graft.models.tokenizer.files import NEW_TOKENS_RECORD

ID_MAP_RECORD = "graft_id_map.json"

_NEW_TOKENS = RecordFormat("record of new tokens")
_ID_MAP = RecordFormat("token id map")


def read_new_token_ids(model: Model) -> range | None:
    """The ids that the latest expansion added, or None for a model that graft has not expanded."""
    path = model.file(NEW_TOKENS_RECORD)
    match _NEW_TOKENS.read(path):
        case {"first_new_id": int(first), "count": int(count)} if first >= 0 and count > 0:
            return range(first, first + count)
        case {"format": _}:
            raise InputError(f"{path} does not give first_new_id and count.", "Copy it from the expanded model.")
    return None


def new_tokens_record(ids: range) -> bytes:
    """The content of graft_vocabulary.json."""
    record = _NEW_TOKENS.versioned({"first_new_id": ids.start, "count": len(ids)})
    return f"{json.dumps(record, indent=2)}\n".encode()


def id_map_record(old_ids: Sequence[int | None]) -> bytes:
    """The content of graft_id_map.json: for each id, the id that its token had before, or None for a new token."""
    return json.dumps(_ID_MAP.versioned({"old_ids": list(old_ids)})).encode()
