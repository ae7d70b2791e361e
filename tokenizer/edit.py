"""Gives the tokenizer editor an expansion's vocabulary: the old tokens that are kept, and then the new ones."""

from graft.core.storage import Json
from graft.models.folder import Model
from graft.models.tokenizer.conversion import edit_proto
from graft.models.tokenizer.editor import TokenizerEditor, added_token
from graft.models.tokenizer.files import NEW_TOKENS_RECORD, TokenizerFiles
from graft.tokenizer.learn.base import BpeTokenizer, NewToken


def edit_tokenizer(
    model: Model,
    base: BpeTokenizer,
    tokens: list[NewToken],
    kept: list[int] | None = None,
    entries: dict[str, Json] | None = None,
) -> TokenizerEditor:
    """Adds `tokens` after the old ones, which keep their ids unless `kept` leaves some out.

    `entries` has the flags of added tokens that come from another tokenizer.
    """
    new_ids = {old: new for new, old in enumerate(kept or range(base.first_new_id))}
    # Added tokens go into the vocabulary too, or `tokenizers` would number them again after the new ones.
    old = sorted((new_ids[index], string) for string, index in base.vocabulary.items() if index in new_ids)
    vocab = {string: index for index, string in old}
    vocab |= {token.string: index for index, token in enumerate(tokens, start=len(new_ids))}
    merges = [pair for pair in base.merges if "".join(pair) in vocab]
    merges += [token.parts for token in tokens if token.parts]
    special = {token.string: vocab[token.string] for token in tokens if token.special}
    added = base.added | {text: added_token(text, special=True) for text in special} | (entries or {})
    pieces = {token.string: token.special for token in tokens}
    proto = edit_proto(base.proto, base.tokenizer.backend, new_ids, pieces) if base.proto else None

    editor = TokenizerEditor(TokenizerFiles(model))
    editor.files.pop(NEW_TOKENS_RECORD, None)
    if kept is not None:
        editor.renumber(new_ids.get)
    editor.state_special_tokens(base.role_tokens, len(vocab))
    editor.add_special_tokens({text: index for text, index in special.items() if added[text]["special"]})
    editor.set_vocabulary(vocab, merges, [entry | {"id": vocab[text]} for text, entry in added.items()], proto)
    return editor
