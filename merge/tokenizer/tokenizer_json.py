"""Rewrites a tokenizer.json for a vocabulary that gained tokens from other models, or lost some."""

from graft.core.errors import InputError
from graft.core.storage import Json
from graft.merge.vocabulary import Vocabulary

_ADDED = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": False}
_SPLITTING = ("normalizer", "pre_tokenizer")


def rebuilt_tokenizer(vocabulary: Vocabulary) -> Json:
    """Added tokens stay added tokens. Ordinary ones come with the merge rules that make them."""
    tokenizer = _read(vocabulary, vocabulary.source)
    model, ids = tokenizer["model"], vocabulary.ids
    added = {token["content"]: token for token in tokenizer.get("added_tokens") or () if token["content"] in ids}
    ordinary = set(_ordinary(model))
    own = [token for token in ids if token not in vocabulary.new_tokens]
    added |= {token: {**_ADDED, "special": True} for token in own if token not in ordinary and token not in added}
    merges = [pair for pair in _pairs(model) if _is_usable(pair, ids)]
    grown = False

    for donor in dict.fromkeys(vocabulary.new_tokens.values()):
        new = {token for token, giver in vocabulary.new_tokens.items() if giver == donor}
        theirs = _read(vocabulary, donor) if donor is not None else {"model": {"vocab": {}}}
        their_added = {token["content"]: token for token in theirs.get("added_tokens") or ()}
        pieces = (new & set(_ordinary(theirs["model"]))) - their_added.keys()
        added |= {token: their_added.get(token, _ADDED) for token in new - pieces}
        if pieces and donor is not None:
            if not _split_alike(tokenizer, theirs):
                name = vocabulary.inputs.names[donor]
                cause = f"{name} has {len(pieces):,} tokens, such as {min(pieces)!r}, of another kind of tokenizer."
                raise InputError(cause, "They cannot join a union. Set `tokenizer.source` to base or to one model.")
            merges += [pair for pair in _pairs(theirs["model"]) if "".join(pair) in pieces and _is_usable(pair, ids)]
            grown = True

    if isinstance(model["vocab"], dict):
        # The library numbers added tokens from the end of `vocab`, unless they are in it.
        model["vocab"] = {token: i for token, i in ids.items() if grown or token in ordinary}
    if "merges" in model:
        as_text = not model["merges"] or isinstance(model["merges"][0], str)  # older loaders read only this form
        as_text &= not any(" " in half for pair in merges for half in pair)
        model["merges"] = [" ".join(pair) if as_text else pair for pair in merges]
    tokenizer["added_tokens"] = [
        {**added[text], "id": ids[text], "content": text} for text in sorted(added, key=ids.__getitem__)
    ]
    return tokenizer


def _read(vocabulary: Vocabulary, donor: int) -> Json:
    if tokenizer := vocabulary.inputs.models[donor].json("tokenizer.json"):
        return tokenizer
    cause = f"The vocabulary cannot be changed, since {vocabulary.inputs.names[donor]} has no tokenizer.json."
    raise InputError(cause, "Save its tokenizer again with transformers, which writes one.")


def _ordinary(model: Json) -> list[str]:
    return [entry if isinstance(entry, str) else entry[0] for entry in model["vocab"]]


def _pairs(model: Json) -> list[list[str]]:
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", ())]


def _is_usable(pair: list[str], ids: dict[str, int]) -> bool:
    return pair[0] in ids and pair[1] in ids and "".join(pair) in ids


def _split_alike(one: Json, other: Json) -> bool:
    """Merge rules carry over only between BPE models that spell text the same way."""

    def spelling(tokenizer: Json) -> tuple[bool, bool]:
        splitting = str([tokenizer.get(key) for key in _SPLITTING])
        return "ByteLevel" in splitting, "▁" in splitting

    return all("merges" in each["model"] for each in (one, other)) and spelling(one) == spelling(other)
