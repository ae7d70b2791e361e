"""Finds the old tokens that `prune` must keep."""

from collections import defaultdict

import numpy as np

from graft.models.folder import Model
from graft.models.tokenizer.conversion import NORMAL
from graft.models.tokenizer.files import TokenizerFiles
from graft.models.tokenizer.token_ids import config_ids, ids_in
from graft.models.tokenizer.token_strings import BYTE_PIECE, SPACE
from graft.tokenizer.learn.base import BpeTokenizer, NewToken

SPEAKERS = ("system", "user", "assistant", "model", "tool")


def needed_ids(model: Model, base: BpeTokenizer, tokens: list[NewToken], uses: np.ndarray) -> list[int]:
    """The old ids that the text uses or that the model cannot do without, and the tokens that they merge from."""
    strings = {index: string for string, index in base.vocabulary.items()}
    files = TokenizerFiles(model)
    used = set(np.flatnonzero(uses[: base.first_new_id]).tolist())
    used.update(config_ids(model.config), ids_in(files.generation_config), _chat_ids(files, base))
    used.update(index for index, piece in enumerate(base.proto.pieces if base.proto else ()) if piece.type != NORMAL)
    pending = [strings[index] for index in used if index in strings]
    pending += [*(token.string for token in tokens), *_essential_tokens(files, base)]
    parts: dict[str, list[str]] = defaultdict(list)
    for pair in base.merges + [token.parts for token in tokens if token.parts]:
        parts["".join(pair)] += pair
    needed = set(pending)
    while pending:
        steps = set(parts[pending.pop()]) - needed
        needed |= steps
        pending += steps
    return sorted(base.vocabulary[string] for string in needed & base.vocabulary.keys())


def _essential_tokens(files: TokenizerFiles, base: BpeTokenizer) -> list[str]:
    """Special tokens, and those from which any text can still be encoded."""
    named = filter(
        None, [*files.special_tokens.values(), *files.processor_tokens, base.tokenizer.backend.model.unk_token]
    )
    letters = (s for s in base.vocabulary if len(s) == 1 and (base.byte_level or s.isascii() or s == SPACE))
    return [*base.added, *named, *letters, *filter(BYTE_PIECE.fullmatch, base.vocabulary)]


def _chat_ids(files: TokenizerFiles, base: BpeTokenizer) -> list[int]:
    """The tokens of the words in the chat templates. A chat model was trained on exactly these."""
    template = "\n".join(files.chat_templates.values())
    if not template:
        return []
    words = {*"".join(c if c.isalpha() else " " for c in template.replace("\\n", " ")).split(), *SPEAKERS}
    texts = [template.replace("\\n", "\n"), *(f"\n{word} {word}" for word in words)]
    return [index for ids in base.tokenizer.encode(texts) for index in ids]
