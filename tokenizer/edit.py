"""Gives the tokenizer editor an expansion's vocabulary: the old tokens that are kept, and then the new ones."""

from graft.models.folder import Model
from graft.models.tokenizer.conversion import edit_proto
from graft.models.tokenizer.editor import MODEL_INPUT_NAMES, TokenizerEditor, added_token
from graft.models.tokenizer.files import NEW_TOKENS_RECORD, TOKENIZER_CONFIG, TokenizerFiles
from graft.tokenizer.learn.base import BpeTokenizer, NewToken


def edit_tokenizer(
    model: Model, base: BpeTokenizer, tokens: list[NewToken], kept: list[int] | None = None
) -> TokenizerEditor:
    """Adds `tokens` after the old ones, which keep their ids unless `kept` leaves some out."""
    new_ids = {old: new for new, old in enumerate(kept or range(base.first_new_id))}
    # Added tokens go into the vocabulary too, or `tokenizers` would number them again after the new ones.
    old = sorted((new_ids[index], string) for string, index in base.vocabulary.items() if index in new_ids)
    vocab = {string: index for index, string in old}
    vocab |= {token.string: index for index, token in enumerate(tokens, start=len(new_ids))}
    merges = [pair for pair in base.merges if "".join(pair) in vocab]
    merges += [token.parts for token in tokens if token.parts]
    special = {token.string: vocab[token.string] for token in tokens if token.special}
    added = base.added | {text: added_token(text, special=True) for text in special}
    pieces = {token.string: token.special for token in tokens}
    proto = edit_proto(base.proto, base.tokenizer.backend, new_ids, pieces) if base.proto else None

    editor = TokenizerEditor(TokenizerFiles(model))
    editor.files.pop(NEW_TOKENS_RECORD, None)
    if kept is not None:
        editor.renumber(new_ids.get)
    _state_settings(editor, base, len(vocab))
    editor.add_special_tokens(special)
    editor.set_vocabulary(vocab, merges, [entry | {"id": vocab[text]} for text, entry in added.items()], proto)
    return editor


def _state_settings(editor: TokenizerEditor, base: BpeTokenizer, size: int) -> None:
    """Names the special tokens in tokenizer_config.json, where they were known only from other files."""
    tokenizer, files = base.tokenizer, editor.source
    found = {
        "bos_token": None if tokenizer.bos is None else tokenizer.backend.id_to_token(tokenizer.bos),
        "eos_token": tokenizer.backend.id_to_token(tokenizer.eos),
        "unk_token": tokenizer.backend.model.unk_token,
        "model_input_names": MODEL_INPUT_NAMES,
    }
    settings = found | files.special_tokens | files.tokenizer_config
    if "vocab_size" in settings:
        settings["vocab_size"] = size
    editor.write(TOKENIZER_CONFIG, settings)
