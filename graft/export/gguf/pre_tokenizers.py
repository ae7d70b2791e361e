"""Which of llama.cpp's built-in tokenizers cuts text as a tokenizer.json does.

llama.cpp's converter tells by the ids of a sample text, which new tokens change. This goes by structure.
"""

from graft.core.errors import InputError
from graft.core.storage import Json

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


def splitter_keys(definition: Json, model: str) -> Json:
    """`definition` is tokenizer.json as the library writes it."""
    settings = definition["model"]
    steps = _steps(definition["normalizer"]) + _steps(definition["pre_tokenizer"])
    if settings["type"] == "BPE" and settings["merges"] and not _marks_word_parts(settings):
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


def _steps(step: Json | None) -> list[Json]:
    if step is None:
        return []
    if step["type"] == "Sequence":
        return [part for inner in step.get("normalizers") or step.get("pretokenizers", []) for part in _steps(inner)]
    return [{key: value for key, value in step.items() if key != "trim_offsets"}]


def _marks_word_parts(settings: Json) -> bool:
    return bool(settings["continuing_subword_prefix"] or settings["end_of_word_suffix"])


def _has_every_byte(settings: Json) -> bool:
    return settings["byte_fallback"] and all(f"<0x{byte:02X}>" in settings["vocab"] for byte in range(256))
