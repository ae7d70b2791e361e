"""Describes a tokenizer in GGUF's keys. One that llama.cpp would apply differently is refused."""

import json
import re

from gguf import TokenType

from graft.core.errors import InputError
from graft.core.progress import warn
from graft.core.storage import Json
from graft.models.folder import Model
from graft.models.tokenizer.chat import encode_prompt
from graft.models.tokenizer.definition import TokenizerDefinition
from graft.models.tokenizer.files import TokenizerFiles
from graft.models.tokenizer.portable import require_one_spelling
from graft.models.tokenizer.reader import Tokenizer, load_tokenizer
from graft.models.tokenizer.token_strings import BYTE_PIECE
from graft.models.vocabulary import missing_embeddings

_CONTROL_SHAPED = re.compile(r"<\|.+\|>")
_STOPS_ANYWAY = ("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>")
_STOP_KEYS = ("eot_token_id", "eom_token_id")

_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


def _split(pattern: str) -> list[Json]:
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return [split, _BYTES | {"use_regex": False}]


# Each name's steps, and whether a word that is a token skips the merges.
_BYTE_LEVEL: dict[str, tuple[list[Json], bool]] = {
    "gpt-2": ([_BYTES], False),
    "smollm": ([{"type": "Digits", "individual_digits": True}, _BYTES], False),
    "llama-bpe": (_split(_LLAMA3), True),
    "smaug-bpe": (_split(_LLAMA3), False),  # Llama 3's, as older libraries saved it
    "qwen2": ([{"type": "NFC"}, *_split(_LLAMA3.replace("{1,3}", ""))], False),
    "tekken": (_split(_TEKKEN), True),
}

_SPACES: Json = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_METASPACE: Json = {"type": "Metaspace", "replacement": "▁", "split": False}
_SCHEMES = {"first": True, "always": True, "never": False}
# The spellings of SentencePiece, and whether each puts a space before the text.
_SENTENCEPIECE: list[tuple[list[Json], bool]] = [
    ([{"type": "Prepend", "prepend": "▁"}, _SPACES], True),
    ([_SPACES], False),
    *(([_METASPACE | {"prepend_scheme": scheme}], adds) for scheme, adds in _SCHEMES.items()),
    *(([_SPACES, _METASPACE | {"prepend_scheme": scheme}], adds) for scheme, adds in _SCHEMES.items()),
]


def vocabulary_keys(model: Model, vocab_size: int) -> Json:
    """Returns the tokenizer's keys, with one token for each of the `vocab_size` embeddings."""
    tokenizer = load_tokenizer(model)
    definition = TokenizerDefinition(json.loads(tokenizer.backend.to_str()))
    added = {text: entry["id"] for text, entry in definition.added_tokens.items()}
    stops = {tokenizer.backend.id_to_token(index) or f"stop token {index}": index for index in tokenizer.stop_ids}
    if error := missing_embeddings(model.name, definition.vocab | added | stops, vocab_size):
        raise error
    require_one_spelling(TokenizerFiles(model))
    keys = _pre_tokenizer_keys(definition, model.name)
    if keys["pre"] == "tekken":
        warn(f"llama.cpp splits words with combining marks, as in Hindi, unlike the tokenizer of {model.name}.")
    tokens, kinds = _tokens(definition, vocab_size)
    merges = definition.merges
    keys |= {"scores": _scores(tokens, merges)} if keys["model"] == "llama" else {"merges": list(map(" ".join, merges))}
    keys |= {"tokens": tokens, "token_type": [int(kind) for kind in kinds]}
    keys |= _special_ids(model, tokenizer, definition) | _stop_ids(model, tokenizer, tokens)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _templates(model)


def _tokens(definition: TokenizerDefinition, vocab_size: int) -> tuple[list[str], list[TokenType]]:
    settings = definition.model
    tokens, kinds = [f"[PAD{index}]" for index in range(vocab_size)], [TokenType.UNUSED] * vocab_size
    for text, index in definition.vocab.items():
        tokens[index], kinds[index] = text, TokenType.NORMAL
    for added in definition.added_tokens.values():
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


def _pre_tokenizer_keys(definition: TokenizerDefinition, model: str) -> Json:
    """Names the built-in tokenizer of llama.cpp that splits text as this tokenizer.json does.

    llama.cpp's converter tells by the ids of a sample text, which new tokens change. This goes by structure.
    """
    settings = definition.model
    steps = [{key: value for key, value in step.items() if key != "trim_offsets"} for step in definition.steps]
    if settings["type"] == "BPE" and settings["merges"] and not definition.marks_word_parts:
        for name, known in _BYTE_LEVEL.items():
            if (steps, settings["ignore_merges"]) == known:
                return {"model": "gpt2", "pre": name}
        for known_steps, adds_space in _SENTENCEPIECE:
            if steps == known_steps and _has_every_byte(settings) and not settings["ignore_merges"]:
                return {"model": "llama", "pre": "default", "add_space_prefix": adds_space}
    found = ", ".join([*(step["type"] for step in steps), settings["type"]])
    raise InputError(
        f"The tokenizer of {model} ({found}) is none that graft can match in llama.cpp, and a guess gives wrong ids.",
        "Use its base model's own tokenizer: Llama's, Mistral's, Qwen's, SmolLM2's or GPT-2's, with any new tokens.",
    )


def _has_every_byte(settings: Json) -> bool:
    return settings["byte_fallback"] and all(f"<0x{byte:02X}>" in settings["vocab"] for byte in range(256))
