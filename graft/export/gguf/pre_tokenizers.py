"""Finds the built-in tokenizer of llama.cpp that splits text as a tokenizer.json does.

llama.cpp's converter tells by the ids of a sample text, which new tokens change. This goes by structure.
"""

from dataclasses import dataclass

from tokenizers.models import BPE

from graft.core.errors import InputError
from graft.core.progress import warn
from graft.core.storage import Json
from graft.models.tokenizer.definition import TokenizerDefinition

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_WHITESPACE}"
_QWEN2 = _LLAMA3.replace("{1,3}", "")
_QWEN3_5 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_WHITESPACE}"
_CASED_WORDS = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_TEKKEN = "|".join([*_CASED_WORDS, r"\p{N}", _SYMBOLS, _WHITESPACE])
_O200K = "|".join([*(f"{word}{_CONTRACTION}?" for word in _CASED_WORDS), r"\p{N}{1,3}", _SYMBOLS, _WHITESPACE])
_EXAONE4_5 = (
    rf"{_CONTRACTION}|{_LEAD}(?:\p{{L}}\p{{M}}*(?: \p{{L}}\p{{M}}*)*)+"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]?|\s*[\r\n]|\s+(?!\S)|\s+"
)
_THOUSANDS = r"\d{1,3}(?=(?:\d{3})*\b)"
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}


def _split(*patterns: str) -> list[Json]:
    isolate = {"type": "Split", "behavior": "Isolated", "invert": False}
    return [*(isolate | {"pattern": {"Regex": pattern}} for pattern in patterns), _BYTES | {"use_regex": False}]


@dataclass(frozen=True)
class _Splitter:
    """One of llama.cpp's pre-tokenizers for byte-level BPE."""

    steps: list[Json]
    ignore_merges: bool = False  # a word that is a token skips the merges
    breaks_at_marks: bool = False  # llama.cpp's copy of the pattern does not count combining marks as letters


# llama.cpp has several names for some of these. One is enough.
_BYTE_LEVEL = {
    "gpt-2": _Splitter([_BYTES]),  # EXAONE 4 too
    "smollm": _Splitter([{"type": "Digits", "individual_digits": True}, _BYTES]),  # Granite 3 and Command R too
    "llama-bpe": _Splitter(_split(_LLAMA3), ignore_merges=True),  # SmolLM3 too
    "smaug-bpe": _Splitter(_split(_LLAMA3)),  # OLMo, Phi-4, Granite 4, and Llama 3 as older libraries saved it
    "qwen2": _Splitter(_split(_QWEN2)),
    "qwen35": _Splitter(_split(_QWEN3_5)),
    "tekken": _Splitter(_split(_TEKKEN), ignore_merges=True, breaks_at_marks=True),  # Apertus too
    "gpt-4o": _Splitter(_split(_O200K), breaks_at_marks=True),  # gpt-oss and Phi-4-mini
    "tiny_aya": _Splitter(_split(_THOUSANDS, _O200K)),
    "exaone-moe": _Splitter(_split(_EXAONE4_5)),
}

_SPACES: Json = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_AT_SPACES: Json = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
_METASPACE: Json = {"type": "Metaspace", "replacement": "▁", "split": False}
_SCHEMES = {"first": True, "always": True, "never": False}
# The spellings of SentencePiece, and whether each puts a space before the text.
_SENTENCEPIECE: list[tuple[list[Json], bool]] = [
    ([{"type": "Prepend", "prepend": "▁"}, _SPACES], True),
    ([_SPACES], False),
    ([_SPACES, _AT_SPACES], False),  # Gemma's, in which no space is left to split at
    *(([_METASPACE | {"prepend_scheme": scheme}], adds) for scheme, adds in _SCHEMES.items()),
    *(([_SPACES, _METASPACE | {"prepend_scheme": scheme}], adds) for scheme, adds in _SCHEMES.items()),
]


def pre_tokenizer_keys(definition: TokenizerDefinition, model: str) -> Json:
    """Returns the keys that choose llama.cpp's tokenizer, or refuses a tokenizer that it does not have."""
    settings, steps = definition.model, [_usual_spelling(step) for step in definition.steps]
    if settings["type"] == "BPE" and settings["merges"] and not definition.marks_word_parts:
        if name := _find_splitter(definition, [step for step in steps if step["type"] not in ("NFC", "NFKC")]):
            if _BYTE_LEVEL[name].breaks_at_marks:
                warn(f"llama.cpp splits words with combining marks, as in Hindi, unlike the tokenizer of {model}.")
            if {"type": "NFKC"} in steps:
                warn(f"llama.cpp does not normalize text, unlike the tokenizer of {model}. Give it text in NFKC.")
            return {"model": "gpt2", "pre": name}
        for known_steps, adds_space in _SENTENCEPIECE:
            if steps == known_steps and _has_every_byte(settings) and not settings["ignore_merges"]:
                return {"model": "llama", "pre": "default", "add_space_prefix": adds_space}
    found = ", ".join([*(step["type"] for step in steps), settings["type"]])
    raise InputError(
        f"The tokenizer of {model} ({found}) is none that graft can match in llama.cpp, and a guess gives wrong ids.",
        "Use the tokenizer of a base model that graft supports, with any new tokens.",
    )


def _usual_spelling(step: Json) -> Json:
    """Returns the step without what cannot change the ids."""
    step = {key: value for key, value in step.items() if key != "trim_offsets"}
    # These patterns match all of any text, so removing what they do not match removes nothing.
    covers_text = step.get("pattern") in ({"Regex": _LLAMA3}, {"Regex": _O200K})
    if covers_text and (step.get("behavior"), step.get("invert")) == ("Removed", True):
        return step | {"behavior": "Isolated", "invert": False}
    return step


def _find_splitter(definition: TokenizerDefinition, steps: list[Json]) -> str | None:
    alike = {splitter.ignore_merges: name for name, splitter in _BYTE_LEVEL.items() if splitter.steps == steps}
    if name := alike.get(definition.model["ignore_merges"]):
        return name
    return next(iter(alike.values())) if alike and _merges_make_every_token(definition) else None


def _merges_make_every_token(definition: TokenizerDefinition) -> bool:
    """Tells whether `ignore_merges` makes no difference."""
    bpe = BPE(definition.vocab, definition.merges)
    return all(len(bpe.tokenize(token)) == 1 for token in definition.vocab if token not in definition.added_tokens)


def _has_every_byte(settings: Json) -> bool:
    """Gemma 2 has no piece for the byte 0x09, and needs none, because the tab is a token."""
    vocab = settings["vocab"]
    missing = (byte for byte in range(256) if f"<0x{byte:02X}>" not in vocab)
    return settings["byte_fallback"] and all(byte < 128 and chr(byte) in vocab for byte in missing)
