"""Gives the tokenizer editor a merge's vocabulary, which gained tokens from other models or lost some."""

from graft.core.errors import InputError
from graft.core.storage import Json
from graft.merge.vocabulary import Vocabulary
from graft.models.tokenizer.definition import TokenizerDefinition
from graft.models.tokenizer.editor import TokenizerEditor, added_token
from graft.models.tokenizer.files import TokenizerFiles
from graft.models.tokenizer.reader import read_definition


def set_merged_vocabulary(editor: TokenizerEditor, vocabulary: Vocabulary) -> None:
    """Writes the vocabulary. Added tokens stay added tokens, and ordinary ones come with the merges that make them."""
    definition, ids = TokenizerDefinition(editor.definition), vocabulary.ids
    ordinary = definition.vocab.keys()
    added = {text: entry for text, entry in definition.added_tokens.items() if text in ids}
    for token in ids.keys() - vocabulary.new_tokens.keys() - ordinary - added.keys():  # listed only in the configs
        added[token] = _new_entry(token, special=True)
    merges = _usable_merges(definition, ids)
    gained_ordinary = False

    for giver in dict.fromkeys(vocabulary.new_tokens.values()):
        new = {token for token, model in vocabulary.new_tokens.items() if model == giver}
        if giver is None:  # named in `tokenizer.tokens`
            added |= {token: _new_entry(token, special=False) for token in new}
            continue
        theirs = TokenizerDefinition(read_definition(TokenizerFiles(vocabulary.inputs.models[giver])))
        their_added = theirs.added_tokens
        pieces = (new & theirs.vocab.keys()) - their_added.keys()
        added |= {token: their_added.get(token) or _new_entry(token, special=False) for token in new - pieces}
        if not pieces:
            continue
        if not _are_compatible(definition, theirs):
            name = vocabulary.inputs.names[giver]
            cause = f"{name} has {len(pieces):,} tokens, such as {min(pieces)!r}, of another kind of tokenizer."
            raise InputError(cause, "They cannot join a union. Set `tokenizer.source` to base or to one model.")
        merges += [pair for pair in _usable_merges(theirs, ids) if "".join(pair) in pieces]
        gained_ordinary = True

    # The library numbers added tokens from the end of `vocab`, unless they are in it.
    vocab = {token: index for token, index in ids.items() if gained_ordinary or token in ordinary}
    entries = [added[text] | {"id": ids[text], "content": text} for text in sorted(added, key=ids.__getitem__)]
    editor.remove_older_formats()
    editor.set_vocabulary(vocab, merges, entries, end="")
    editor.forget_missing_tokens(ids)


def _new_entry(token: str, special: bool) -> Json:
    """An added token's flags. Its id and content follow them."""
    return {key: value for key, value in added_token(token, special).items() if key != "content"}


def _usable_merges(definition: TokenizerDefinition, ids: dict[str, int]) -> list[list[str]]:
    return [[left, right] for left, right in definition.merges if left in ids and right in ids and left + right in ids]


def _are_compatible(one: TokenizerDefinition, other: TokenizerDefinition) -> bool:
    """Whether merges carry over between two tokenizers: both are BPE, and write token strings in the same way."""
    same_alphabet = (one.is_byte_level, one.marks_spaces) == (other.is_byte_level, other.marks_spaces)
    return one.is_bpe and other.is_bpe and same_alphabet
