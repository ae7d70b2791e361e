"""Describes a tokenizer in GGUF's keys. One that llama.cpp would apply differently is refused."""

import json
import re

from gguf import TokenType

from graft.core.errors import InputError
from graft.core.progress import warn
from graft.core.storage import Json
from graft.export.gguf.pre_tokenizers import pre_tokenizer_keys
from graft.models.folder import Model
from graft.models.tokenizer.chat import encode_prompt
from graft.models.tokenizer.definition import TokenizerDefinition
from graft.models.tokenizer.files import TokenizerFiles
from graft.models.tokenizer.portable import require_one_spelling
from graft.models.tokenizer.reader import Tokenizer, load_tokenizer
from graft.models.tokenizer.token_strings import BYTE_PIECE
from graft.models.vocabulary import missing_embeddings

_CONTROL_SHAPED = re.compile(r"<\|.+\|>")
# llama.cpp prints no control token, and its chat parser must see these in Gemma 4's answers.
_PRINTED = re.compile(r'<\|(channel|tool_call|tool_response)>|<(channel|tool_call|tool_response)\|>|<\|"\|>')
_STOPS_ANYWAY = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>")
_STOP_KEYS = ("eot_token_id", "eom_token_id")
_PHI3_NAME = re.compile(r"(phi)-?3", re.IGNORECASE)
_PHI3_TOKENS = ("<unk>", "<s>", "</s>", "<|endoftext|>")


def vocabulary_keys(model: Model, vocab_size: int) -> Json:
    """Returns the tokenizer's keys, with one token for each of the `vocab_size` embeddings."""
    tokenizer = load_tokenizer(model)
    definition = TokenizerDefinition(json.loads(tokenizer.backend.to_str()))
    added = {text: entry["id"] for text, entry in definition.added_tokens.items()}
    stops = {tokenizer.backend.id_to_token(index) or f"stop token {index}": index for index in tokenizer.stop_ids}
    if error := missing_embeddings(model.name, definition.vocab | added | stops, vocab_size):
        raise error
    require_one_spelling(TokenizerFiles(model))
    keys = pre_tokenizer_keys(definition, model.name)
    tokens, kinds = _tokens(definition, vocab_size)
    merges = definition.merges
    keys |= {"scores": _scores(tokens, merges)} if keys["model"] == "llama" else {"merges": list(map(" ".join, merges))}
    keys |= {"tokens": tokens, "token_type": [int(kind) for kind in kinds]}
    keys |= _special_ids(model, tokenizer, definition) | _stop_ids(model, tokenizer, tokens)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _templates(model)


def name_for_tokenizer(name: str, architecture: str, keys: Json) -> str:
    """Returns the model's name, changed if llama.cpp would take it for the wrong tokenizer.

    Only for a name that holds "phi-3" or "phi3" does llama.cpp drop the whitespace after a special token, as Phi-3's
    tokenizer does. It cannot load a file with such a name that lacks one of Phi-3's tokens.
    """
    if not set(keys["tokenizer.ggml.tokens"]).issuperset(_PHI3_TOKENS):
        return _PHI3_NAME.sub(r"\1 3", name)
    return f"{name} (Phi-3)" if architecture == "phi3" and not _PHI3_NAME.search(name) else name


def _tokens(definition: TokenizerDefinition, vocab_size: int) -> tuple[list[str], list[TokenType]]:
    settings = definition.model
    tokens, kinds = [f"[PAD{index}]" for index in range(vocab_size)], [TokenType.UNUSED] * vocab_size
    for text, index in definition.vocab.items():
        tokens[index], kinds[index] = text, TokenType.NORMAL
    for added in definition.added_tokens.values():
        text, is_control = added["content"], added["special"] or _CONTROL_SHAPED.fullmatch(added["content"])
        # llama.cpp looks for an added token in the text as it was typed.
        tokens[added["id"]] = text.replace("▁", " ") if settings["byte_fallback"] and not is_control else text
        kinds[added["id"]] = (
            TokenType.CONTROL if is_control and not _PRINTED.fullmatch(text) else TokenType.USER_DEFINED
        )
    for index, text in enumerate(tokens):
        if text == settings["unk_token"]:
            kinds[index] = TokenType.UNKNOWN
        elif settings["byte_fallback"] and BYTE_PIECE.fullmatch(text):
            kinds[index] = TokenType.BYTE
    return tokens, kinds


def _scores(tokens: list[str], merges: list[tuple[str, str]]) -> list[float]:
    """Scores each token by minus the rank of its first merge, since llama.cpp makes the best-scoring token first."""
    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def _special_ids(model: Model, tokenizer: Tokenizer, definition: TokenizerDefinition) -> Json:
    roles = TokenizerFiles(model).special_tokens
    named = {"unknown": roles.get("unk_token") or definition.model["unk_token"], "padding": roles.get("pad_token")}
    ids = {f"{role}_token_id": tokenizer.backend.token_to_id(text) for role, text in named.items() if text}
    return {
        "bos_token_id": tokenizer.start,  # without one, llama.cpp takes token 11
        "eos_token_id": tokenizer.eos,
        "add_bos_token": tokenizer.adds_bos,
        "add_eos_token": tokenizer.adds_eos,
        **{key: index for key, index in ids.items() if index is not None},
    }


def _stop_ids(model: Model, tokenizer: Tokenizer, tokens: list[str]) -> Json:
    """Lists the stop tokens. GGUF has room for two beside EOS, which go first to those of the chat template.

    llama.cpp knows some more by their text.
    """
    others = [index for index in sorted(tokenizer.stop_ids - {tokenizer.eos}) if tokens[index] not in _STOPS_ANYWAY]
    if len(others) > len(_STOP_KEYS):
        templates = TokenizerFiles(model).chat_templates
        chat = "".join(templates.values())
        if "default" in templates:  # a template may name a token through a variable
            chat += tokenizer.decode(encode_prompt(model, tokenizer, "Hello"))
        others.sort(key=lambda index: tokens[index] not in chat)
        lost = [tokens[index] for index in others[len(_STOP_KEYS) :]]
        if lost[0] in chat:
            in_chat = ", ".join(tokens[index] for index in others if tokens[index] in chat)
            cause = f"The chat template of {model.name} uses more stop tokens than GGUF has room for: {in_chat}."
            fix = f"In `eos_token_id` of its generation_config.json, keep the {len(_STOP_KEYS)} that end an answer."
            raise InputError(cause, fix)
        warn(f"GGUF cannot list every stop token of {model.name}. Left out, and in no chat template: {', '.join(lost)}")
    return dict(zip(_STOP_KEYS, others, strict=False))


def _templates(model: Model) -> Json:
    key, templates = "tokenizer.chat_template", TokenizerFiles(model).chat_templates
    return {key if name == "default" else f"{key}.{name}": text for name, text in templates.items()}
