"""`graft init`: copies a bundled config, with the JSON Schema that lets an editor check it."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from graft import __version__
from graft.core.config import CONFIGS
from graft.core.errors import InputError
from graft.core.storage import Json, Location, is_local, locate, write_whole

_KINDS = {"recipes": "recipe", "train": "train", "merge": "merge", "clusters": "cluster"}  # by folder
_CURRENT_BASES = ("gemma", "qwen")  # their recipes are listed first
_NEXT_COMMANDS = {
    "recipe": "graft run {file} --dry-run",
    "train": "graft train {file} runs/{name} --dry-run",
    "merge": "graft merge {file} runs/{name} --dry-run",
    "cluster": "graft doctor --cluster {file}",
}


@dataclass(frozen=True)
class Example:
    """A bundled config."""

    kind: str
    path: Path

    @property
    def summary(self) -> str:
        """The first sentence of its opening comment."""
        first_line = self.path.read_text(encoding="utf-8").partition("\n")[0]
        return first_line.removeprefix("# ").partition(". ")[0].rstrip(".:")

    @property
    def target(self) -> str | None:
        """The hardware that its opening comment plans it for."""
        found = re.search(r"^#.* --on (\S+)", self.path.read_text(encoding="utf-8"), re.MULTILINE)
        return found[1] if found else None


def examples() -> dict[str, Example]:
    """Returns the bundled configs by name."""
    return {
        path.stem: Example(kind, path)
        for folder, kind in _KINDS.items()
        for path in sorted(
            (CONFIGS / folder).glob("*.yaml"), key=lambda path: (not path.name.startswith(_CURRENT_BASES), path)
        )
    }


def refuse_other_kinds(file: str, settings: Json, wanted: str) -> None:
    """Refuses a config of another kind with one error, where validation would object to every key."""
    signs = {
        "recipe": list(settings) == ["stages"] and isinstance(settings["stages"], dict),
        "train": {"model", "data"} <= settings.keys(),
        "merge": "merge_method" in settings,
        "cluster": "backend" in settings,
    }
    kind = next((kind for kind, found in signs.items() if found), None)
    if kind and not signs[wanted]:
        command = _NEXT_COMMANDS[kind].format(file=shlex.quote(file), name=shlex.quote(locate(file).stem))
        raise InputError(f"{file} is a {kind} file, not a {wanted} file.", f"Name another file, or try `{command}`.")


def listing() -> str:
    """Returns a line for each bundled config: its name, kind and summary."""
    return "\n".join(f"  {name:19}{example.kind:9}{example.summary}" for name, example in examples().items())


def init(name: str, file: Location | None = None) -> Json:
    """Copies the bundled config `name` to `file`, by default NAME.yaml, and writes its schema beside it.

    Returns `file`, `kind`, `schema`, and `next`, the command that checks the copy. Raises InputError if there is no
    such config, or if the file exists or cannot be written.
    """
    name = name.removesuffix(".yaml")
    example = examples().get(name)
    if not example:
        raise InputError(f"graft has no config named `{name}`.", f"Choose one of these:\n{listing()}")
    file = f"{name}.yaml" if file is None else str(file)
    path = locate(file)
    if not is_local(path):
        raise InputError(f"{file} is not on this machine.", "Name a local file.")
    if os.path.lexists(path.path):
        raise InputError(f"{path} exists, and graft overwrites nothing.", f"Name a new file: graft init {name} FILE")
    schema = path.with_name(f"graft-{__version__}-{example.kind}.schema.json")
    try:
        if not os.path.lexists(schema.path):
            write_whole(schema, (CONFIGS / "schemas" / f"{example.kind}.json").read_bytes())
        write_whole(path, f"# yaml-language-server: $schema=./{schema.name}\n".encode() + example.path.read_bytes())
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.", "Choose another folder.") from None
    command = _NEXT_COMMANDS[example.kind].format(file=shlex.quote(file), name=name)
    if example.target:  # this machine need not have that hardware
        command += f" --on {example.target}"
    return {"file": str(path), "kind": example.kind, "schema": str(schema), "next": command}
