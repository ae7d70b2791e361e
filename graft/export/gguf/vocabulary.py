"""A tokenizer as GGUF's keys. One that llama.cpp would cut differently is refused."""

import json
import re

from gguf import TokenType

from graft.core.errors import InputError
from graft.core.progress import warn
from graft.core.storage import Json
from graft.export.gguf.pre_tokenizers import splitter_keys
from graft.models.folder import Model
from graft.models.tokenizer.chat import read_templates
from graft.models.tokenizer.reader import Tokenizer, load_tokenizer
from graft.models.tokenizer.roles import special_tokens
from graft.models.tokenizer.token_strings import BYTE_PIECE

_CONTROL_SHAPED = re.compile(r"<\|.+\|>")
_STOPS_ANYWAY = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>")
_STOP_KEYS = ("eot_token_id", "eom_token_id")


def vocabulary_keys(model: Model, rows: int) -> Json:
    """There is one token for each of the embedding's `rows`."""
    codec = load_tokenizer(model)
    if (size := max(codec.size, codec.start + 1, *(index + 1 for index in codec.stop_ids))) > rows:
        cause = f"{model.name} has {size:,} token ids but {rows:,} embedding rows."
        raise InputError(cause, "Use the tokenizer that belongs to these weights, or add tokens by `graft expand`.")
    definition = json.loads(codec.backend.to_str())
    keys = splitter_keys(definition, model.name)
    if keys["pre"] == "tekken":
        warn(f"llama.cpp cuts words with combining marks, as in Hindi, unlike the tokenizer of {model.name}.")
    tokens, kinds = _tokens(definition, rows)
    merges = definition["model"]["merges"]
    keys |= {"scores": _scores(tokens, merges)} if keys["model"] == "llama" else {"merges": list(map(" ".join, merges))}
    keys |= {"tokens": tokens, "token_type": [int(kind) for kind in kinds]}
    keys |= _special_ids(model, codec, definition) | _stop_ids(model, codec, tokens)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _templates(model)


def _tokens(definition: Json, rows: int) -> tuple[list[str], list[TokenType]]:
    settings = definition["model"]
    tokens, kinds = [f"[PAD{index}]" for index in range(rows)], [TokenType.UNUSED] * rows
    for text, index in settings["vocab"].items():
        tokens[index], kinds[index] = text, TokenType.NORMAL
    for added in definition["added_tokens"]:
        text, is_control = added["content"], added["special"] or _CONTROL_SHAPED.fullmatch(added["content"])
        # llama.cpp looks for an added token in the text as it was typed.
        tokens[added["id"]] = text.replace("▁", " ") if settings["byte_fallback"] and not is_control else text
        kinds[added["id"]] = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
    for index, text in enumerate(tokens):
        if text == settings["unk_token"]:
            kinds[index] = TokenType.UNKNOWN
        elif settings["byte_fallback"] and BYTE_PIECE.fullmatch(text):
            kinds[index] = TokenType.BYTE
    return tokens, kinds


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """llama.cpp makes the best-scoring token first, so minus the rank of a token's first merge keeps the order."""
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _special_ids(model: Model, codec: Tokenizer, definition: Json) -> Json:
    roles = special_tokens(model)
    named = {"unknown": roles.get("unk_token") or definition["model"]["unk_token"], "padding": roles.get("pad_token")}
    ids = {f"{role}_token_id": codec.backend.token_to_id(text) for role, text in named.items() if text}
    return {
        "bos_token_id": codec.start,  # without one, llama.cpp takes token 11
        "eos_token_id": codec.eos,
        "add_bos_token": codec.adds_bos,
        "add_eos_token": codec.backend.encode("").ids[codec.adds_bos :] == [codec.eos],
        **{key: index for key, index in ids.items() if index is not None},
    }


def _stop_ids(model: Model, codec: Tokenizer, tokens: list[str]) -> Json:
    """GGUF has room for two beside EOS, and llama.cpp knows some more by their spelling."""
    others = [index for index in sorted(codec.stop_ids - {codec.eos}) if tokens[index] not in _STOPS_ANYWAY]
    if lost := others[len(_STOP_KEYS) :]:
        warn(f"GGUF cannot list every stop token of {model.name}. Left out: {', '.join(tokens[i] for i in lost)}")
    return dict(zip(_STOP_KEYS, others, strict=False))


def _templates(model: Model) -> Json:
    key = "tokenizer.chat_template"
    return {key if name == "default" else f"{key}.{name}": text for name, text in read_templates(model).items()}
