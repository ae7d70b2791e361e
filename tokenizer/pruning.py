"""Which old tokens an expansion can drop."""

from collections import defaultdict

import numpy as np

from graft.models.folder import Model
from graft.models.tokenizer.chat import read_templates
from graft.models.tokenizer.roles import renumbered, special_tokens
from graft.models.tokenizer.sentencepiece_file import NORMAL
from graft.models.tokenizer.token_strings import BYTE_PIECE, SPACE
from graft.tokenizer.base import Base, NewToken

_SPEAKERS = ("system", "user", "assistant", "model", "tool")


def needed_ids(model: Model, base: Base, tokens: list[NewToken], uses: np.ndarray) -> list[int]:
    """The old ids that the text uses or that the model cannot do without, and every step that leads to those."""
    spellings = {index: spelling for spelling, index in base.vocabulary.items()}
    used = {*np.flatnonzero(uses[: base.first_new_id]).tolist(), *_configured_ids(model), *_chat_ids(model, base)}
    used.update(index for index, piece in enumerate(base.proto.pieces if base.proto else ()) if piece.type != NORMAL)
    pending = [spellings[index] for index in used if index in spellings]
    pending += [*(token.spelling for token in tokens), *_foundation(model, base)]
    parts: dict[str, list[str]] = defaultdict(list)
    for pair in base.merges + [token.parts for token in tokens if token.parts]:
        parts["".join(pair)] += pair
    needed = set(pending)
    while pending:
        steps = set(parts[pending.pop()]) - needed
        needed |= steps
        pending += steps
    return sorted(base.vocabulary[spelling] for spelling in needed & base.vocabulary.keys())


def _foundation(model: Model, base: Base) -> list[str]:
    """Special tokens, and those from which any text can still be spelled."""
    named = filter(None, [*special_tokens(model).values(), base.codec.backend.model.unk_token])
    letters = (s for s in base.vocabulary if len(s) == 1 and (base.byte_level or s.isascii() or s == SPACE))
    return [*base.added, *named, *letters, *filter(BYTE_PIECE.fullmatch, base.vocabulary)]


def _configured_ids(model: Model) -> list[int]:
    found: list[int] = []
    for settings in (model.raw_config, model.json("generation_config.json")):
        renumbered(settings, found.append)
    return found


def _chat_ids(model: Model, base: Base) -> list[int]:
    """A chat model knows its template's words as the tokens that they are now."""
    if not (template := "\n".join(read_templates(model).values())):
        return []
    words = {*"".join(c if c.isalpha() else " " for c in template.replace("\\n", " ")).split(), *_SPEAKERS}
    texts = [template.replace("\\n", "\n"), *(f"\n{word} {word}" for word in words)]
    return [index for ids in base.codec.encode(texts) for index in ids]
