"""The first, last and padding tokens, which up to four files each name."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from graft.core.storage import Json
from graft.models.checks.findings import Finding
from graft.models.folder import Model
from graft.models.tokenizer.compare import TokenizerGroup, group_tokenizers
from graft.models.tokenizer.roles import ROLES, as_ids

# Generation goes by the first of these that names a token, so the others are compared with that one.
BY_ID = ("generation_config.json", "config.json")
BY_TEXT = ("tokenizer_config.json", "special_tokens_map.json")

_MEND = "Make the files agree, or run `graft heal` with the model that this one came from as --reference."


@dataclass(frozen=True)
class Restored:
    file: str
    key: str
    old: Any
    new: Any


class SpecialTokens:
    def __init__(self, model: Model, rows: int | None) -> None:
        self.model, self.rows = model, rows
        self.tokenizer: TokenizerGroup | None = next(iter(group_tokenizers([model] * model.owns_folder)), None)
        self.files: dict[str, Json] = {name: model.json(name) for name in (*BY_ID, *BY_TEXT) if model.owns_folder}

    def findings(self) -> Iterator[Finding]:
        for role in ROLES:
            if fault := self.fault(role):
                yield Finding(self.model.name, *fault, _MEND)

    def fault(self, role: str) -> tuple[str, str] | None:
        """A finding's kind and cause."""
        named = self.named(role)
        for file, ids in named.items():
            if ids == [None]:
                return (
                    "special-tokens",
                    f"{file} names {self._text(file, role)!r} as {role}, which the vocabulary lacks.",
                )
            if beyond := [i for i in ids if self.rows and i is not None and i >= self.rows]:
                return (
                    "token-ids",
                    f"{file} gives {role} the id {beyond[0]}, beyond the embedding's {self.rows:,} rows.",
                )
        leading = set(next(iter(named.values()), ()))
        if all(leading & set(ids) for ids in named.values()):
            return None
        said = "; ".join(f"{' or '.join(map(self._shown, ids))} in {file}" for file, ids in named.items())
        return "special-tokens", f"The files disagree on the {role} token: {said}."

    def named(self, role: str) -> dict[str, list[int | None]]:
        """The ids that each file gives the role, if it gives any. A token that the vocabulary lacks is None."""
        named: dict[str, list[int | None]] = {}
        for file, settings in self.files.items():
            if file in BY_ID:
                named[file] = [i for i in as_ids(settings.get(f"{role}_token_id")) if type(i) is int and i >= 0]
            elif self.tokenizer and (text := self._text(file, role)):
                named[file] = [self.tokenizer.ids.get(text)]
        return {file: ids for file, ids in named.items() if ids}

    def restored(self, role: str, reference: "SpecialTokens") -> list[Restored]:
        """The edits that give each file the reference's tokens, if those are sound and this model has them."""
        theirs = {file: [self._own_id(reference, i) for i in ids] for file, ids in reference.named(role).items()}
        usable = all(i is not None and i < (self.rows or i + 1) for ids in theirs.values() for i in ids)
        if not theirs or not usable or reference.fault(role):
            return []
        edits = []
        for file, ids in self.named(role).items():
            kin = [theirs[name] for name in (file, *(BY_ID if file in BY_ID else BY_TEXT), *theirs) if name in theirs]
            if file in BY_ID and kin[0] != ids:
                new = kin[0] if len(kin[0]) > 1 else kin[0][0]
                edits.append(Restored(file, f"{role}_token_id", self.files[file][f"{role}_token_id"], new))
            elif file in BY_TEXT and self.tokenizer and kin[0][:1] != ids:
                old, text = self.files[file][f"{role}_token"], self.tokenizer.token(kin[0][0])
                edits.append(
                    Restored(file, f"{role}_token", old, old | {"content": text} if isinstance(old, dict) else text)
                )
        return edits

    def _own_id(self, reference: "SpecialTokens", index: int | None) -> int | None:
        if not (self.tokenizer and reference.tokenizer):
            return index
        return self.tokenizer.ids.get(reference.tokenizer.token(index) or "")

    def _text(self, file: str, role: str) -> str | None:
        token = self.files[file].get(f"{role}_token")
        text = token.get("content") if isinstance(token, dict) else token
        return text if isinstance(text, str) else None

    def _shown(self, index: int | None) -> str:
        token = self.tokenizer.token(index) if self.tokenizer else None
        return f"{token!r} ({index})" if token else str(index)
