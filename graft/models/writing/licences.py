"""A model's licence, which goes along with what is made from it."""

import re
from contextlib import suppress

from upath import UPath

from graft.core.errors import JobError
from graft.core.progress import warn
from graft.core.storage import is_file
from graft.models.folder import Model

_LICENCE = re.compile(r"(LICEN[CS]E|NOTICE|USE_POLICY)([-_]\w+)?(\.txt|\.md)?", re.IGNORECASE)


def copy_licences(model: Model, out: UPath) -> None:
    names = sorted(filter(_LICENCE.fullmatch, model.tree())) if model.owns_folder else []
    with suppress(JobError):  # a model that is otherwise in the Hub cache needs no network
        model.fetch(names)
    if absent := [name for name in names if not is_file(model.file(name))]:
        warn(f"{', '.join(absent)} of {model.name} could not be fetched from the Hub. Copy it to {out}.")
    model.copy_files(out, names)
