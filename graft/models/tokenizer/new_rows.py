"""Which rows of a model an expansion added, and how many rows it leaves."""

from upath import UPath

from graft.core.errors import InputError
from graft.core.storage import Json, is_file, write_json
from graft.models.folder import Model

FILE = "graft_vocabulary.json"
FORMAT = 1
ROW_MULTIPLE = 128  # matrix units and mesh axes divide it


def write_new_rows(folder: UPath, ids: range) -> None:
    write_json(folder / FILE, {"format": FORMAT, "first_new_id": ids.start, "count": len(ids)})


def read_new_rows(model: Model) -> range | None:
    """The ids that the latest expansion added, or None for a model that graft has not expanded."""
    path = model.file(FILE)
    if not is_file(path):
        return None
    match model.json(FILE):
        case {"format": int(version)} if version != FORMAT:
            raise InputError(f"{path} has format {version}, and this graft reads {FORMAT}.", "Upgrade graft.")
        case {"format": int(), "first_new_id": int(first), "count": int(count)} if first >= 0 and count > 0:
            return range(first, first + count)
    raise InputError(f"{path} does not give a format, first_new_id and count.", "Copy it from the expanded model.")


def rows_for(tokens: int, rows: int) -> int:
    """The rows that a matrix of `rows` needs in order to hold `tokens`. It never shrinks."""
    return rows if tokens <= rows else tokens + -tokens % ROW_MULTIPLE


def rows_after_adding(config: Json, add: int) -> int:
    """The vocab_size after an expansion. It can only be lower, if the base has padding rows to use first."""
    return rows_for(config["vocab_size"] + add, config["vocab_size"])
