"""Spells tokenizer files so that transformers 4.57 and 5 load the same tokenizer from them."""

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from graft.core.errors import Problems
from graft.core.storage import Json
from graft.models.tokenizer.definition import TokenizerDefinition, flattened
from graft.models.tokenizer.files import (
    SENTENCEPIECE_MODEL,
    SPECIAL_TOKENS_MAP,
    TOKENIZER_CONFIG,
    TOKENIZER_JSON,
    TokenizerFiles,
    token_text,
)

GENERIC_CLASS = "PreTrainedTokenizerFast"  # it takes tokenizer.json as it is, in transformers 4 and 5
MODEL_INPUT_NAMES = ["input_ids", "attention_mask"]  # transformers 4 would add token_type_ids

# In transformers 4 these classes replace the post-processor of tokenizer.json by `add_bos_token` and `add_eos_token`.
# Each has its default for `add_bos_token`. transformers 5 ignores both keys beside a tokenizer.json.
_FRAMES_BY_CONFIG = {
    "LlamaTokenizer": True,
    "CodeLlamaTokenizer": True,
    "GemmaTokenizer": True,
    "CohereTokenizer": True,
    "GPTNeoXTokenizer": False,
}
_POST_PROCESSOR = re.compile(rb'"post_processor"\s*:\s*(?=null|\{)')
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError)


def portable_files(names: Collection[str], read: Callable[[str], bytes]) -> dict[str, bytes]:
    """Returns the new content of those files of a folder that the two versions would read differently.

    `names` are the paths in the folder, which may have tokenizers in folders below it. Files that are right, and
    files that are too damaged to tell, are not returned.
    """
    changed: dict[str, bytes] = {}
    for name in names:
        if name.rpartition("/")[2] == TOKENIZER_CONFIG:
            with suppress(*_DAMAGE):
                changed |= _portable_tokenizer(name.removesuffix(TOKENIZER_CONFIG), names, read)
    return changed


def require_one_spelling(files: TokenizerFiles) -> None:
    """Refuses tokenizer files that state a setting in two places, with values that make loaders disagree."""
    settings, name = files.tokenizer_config, files.model.name
    with Problems() as problems:
        denied = [role for role in ("bos", "eos") if settings.get(f"add_{role}_token") is False]
        if denied and _class_name(settings) in _FRAMES_BY_CONFIG and files.has(TOKENIZER_JSON):
            with suppress(*_DAMAGE):  # the reader names a damaged file
                framing = _Framing.of(files.read(TOKENIZER_JSON))
                for role in filter(framing.adds, denied):
                    problems.add(
                        f"{name}: {TOKENIZER_CONFIG} has `add_{role}_token: false`, but the post_processor of "
                        f"{TOKENIZER_JSON} adds that token. transformers 4 follows the first, and 5 the second.",
                        f"Set `add_{role}_token` to true. If the model was trained without that token, "
                        "take it out of the post_processor instead.",
                    )
        # Only then does transformers read special_tokens_map.json, and it prefers that file.
        if "added_tokens_decoder" not in settings:
            for key in ("bos_token", "eos_token"):
                one, other = token_text(settings.get(key)), token_text(files.special_tokens_map.get(key))
                if one and other and one != other:
                    cause = f"{name}: `{key}` is {one!r} in {TOKENIZER_CONFIG}, but {other!r} in {SPECIAL_TOKENS_MAP}."
                    problems.add(cause, "Write the token that the model was trained with in both files.")


def stated_framing(settings: Json) -> dict[str, str]:
    """The tokens, by role, that `add_bos_token` and `add_eos_token` put around a text, beside a tokenizer.json.

    They count only for a class that reads them, for one that is not named, and for a model's own code.
    """
    name = _class_name(settings)
    if name not in _FRAMES_BY_CONFIG and settings.get("tokenizer_class") and not settings.get("auto_map"):
        return {}
    # transformers 5, which writes `backend`, saves neither key: there, silence does not mean the class's default.
    defaults = {"bos": _FRAMES_BY_CONFIG.get(name, False) and "backend" not in settings, "eos": False}
    roles = (role for role, default in defaults.items() if settings.get(f"add_{role}_token", default))
    return {role: token for role in roles if (token := token_text(settings.get(f"{role}_token")))}


def add_stated_framing(values: Json, settings: Json) -> None:
    """Puts the tokens of `stated_framing` into the post-processor of a parsed tokenizer.json, if they are missing."""
    definition = TokenizerDefinition(values)
    for role, token in stated_framing(settings).items():
        processor = values.get("post_processor")
        if not _Framing(processor, None).adds(role):
            added = definition.added_tokens.get(token)
            if (index := added["id"] if added else definition.vocab.get(token)) is not None:
                values["post_processor"] = _with_token(processor, role, token, index)


class _Framing(NamedTuple):
    """The post-processor of a tokenizer.json, found without parsing the vocabulary."""

    processor: Json | None
    span: slice | None  # its place among the file's bytes

    @staticmethod
    def of(data: bytes) -> "_Framing":
        if not (match := _POST_PROCESSOR.search(data)):
            return _Framing(None, None)
        text = data[match.end() : match.end() + (1 << 20)].decode(errors="ignore")
        processor, length = json.JSONDecoder().raw_decode(text)
        return _Framing(processor, slice(match.end(), match.end() + len(text[:length].encode())))

    def adds(self, role: str) -> bool:
        """Whether it puts a token before a text (bos), or after it (eos)."""
        return any(
            step["type"] in ("BertProcessing", "RobertaProcessing")
            or (step["type"] == "TemplateProcessing" and "SpecialToken" in step["single"][0 if role == "bos" else -1])
            for step in flattened(self.processor)
        )


def _portable_tokenizer(folder: str, names: Collection[str], read: Callable[[str], bytes]) -> dict[str, bytes]:
    stored = {name: json.loads(read(folder + name)) for name in (TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP)
              if folder + name in names}  # fmt: skip
    spelled = {name: _with_tokens_for_version_4(values) for name, values in stored.items()}
    settings = spelled[TOKENIZER_CONFIG] = _without_paths(spelled[TOKENIZER_CONFIG])
    changed = {}
    if folder + TOKENIZER_JSON in names:
        stated = spelled.get(SPECIAL_TOKENS_MAP, {}) | settings  # before the class changes
        # With `add_prefix_space`, transformers 4 builds Llama's tokenizer from tokenizer.model, and fails without it.
        needs_sentencepiece = _class_name(settings) == "LlamaTokenizer" and settings.get("add_prefix_space") is not None
        if needs_sentencepiece and folder + SENTENCEPIECE_MODEL not in names:
            settings |= {"tokenizer_class": "TokenizersBackend", "padding_side": settings.get("padding_side", "left")}
        if settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = GENERIC_CLASS
            settings.setdefault("model_input_names", MODEL_INPUT_NAMES)
        if stated_framing(stated) or _class_name(settings) in _FRAMES_BY_CONFIG:
            data = read(folder + TOKENIZER_JSON)
            framed = _with_stated_framing(data, stated)
            settings |= _framing_for_version_4(_Framing.of(framed), settings)
            if framed != data:
                changed[folder + TOKENIZER_JSON] = framed
    for name, values in spelled.items():
        if values != stored[name]:
            changed[folder + name] = f"{json.dumps(values, ensure_ascii=False, indent=2)}\n".encode()
    return changed


def _class_name(settings: Json) -> str:
    return str(settings.get("tokenizer_class")).removesuffix("Fast")


def _with_tokens_for_version_4(settings: Json) -> Json:
    """In transformers 4, `extra_special_tokens` holds only tokens with names. Both versions read the result."""
    settings = dict(settings)
    if isinstance(extra := settings.get("extra_special_tokens"), list):
        listed = settings.get("additional_special_tokens") or []
        known = set(map(token_text, listed))
        settings["additional_special_tokens"] = [*listed, *(token for token in extra if token_text(token) not in known)]
        del settings["extra_special_tokens"]
    if named := settings.get("model_specific_special_tokens"):
        settings["extra_special_tokens"] = named | (settings.get("extra_special_tokens") or {})
    return settings


def _without_paths(settings: Json) -> Json:
    """Leaves out the paths that older versions stored. They name the author's folders, and no loader needs them."""
    return {
        key: value
        for key, value in settings.items()
        if not (key.endswith(("_file", "name_or_path")) and isinstance(value, str) and re.search(r"[/\\]", value))
    }


def _with_stated_framing(data: bytes, settings: Json) -> bytes:
    """A tokenizer.json that adds the BOS and EOS that only the settings ask for. The rest keeps its bytes."""
    framing = _Framing.of(data)
    if all(map(framing.adds, stated_framing(settings))):
        return data
    definition = json.loads(data)
    add_stated_framing(definition, settings)
    if (processor := definition.get("post_processor")) == framing.processor:
        return data
    if framing.span is None:
        return json.dumps(definition, ensure_ascii=False).encode()
    return data[: framing.span.start] + json.dumps(processor, ensure_ascii=False).encode() + data[framing.span.stop :]


def _with_token(processor: Json | None, role: str, token: str, index: int) -> Json:
    """A post-processor that also puts the token before each text (bos), or after it (eos)."""
    steps = list(flattened(processor))
    template = next((step for step in steps if step["type"] == "TemplateProcessing"), None)
    if template is None:
        first, second = ({"Sequence": {"id": name, "type_id": type_id}} for type_id, name in enumerate("AB"))
        template = {"type": "TemplateProcessing", "single": [first], "pair": [first, second], "special_tokens": {}}
        steps.append(template)
    for key in ("single", "pair"):
        pieces = []
        for piece in template[key]:
            if "Sequence" in piece:
                special = {"SpecialToken": {"id": token, "type_id": piece["Sequence"]["type_id"]}}
                pieces += [special, piece] if role == "bos" else [piece, special]
            else:
                pieces.append(piece)
        template[key] = pieces
    template["special_tokens"][token] = {"id": token, "ids": [index], "tokens": [token]}
    return template if len(steps) == 1 else {"type": "Sequence", "processors": steps}


def _framing_for_version_4(framing: _Framing, settings: Json) -> Json:
    """The keys with which transformers 4 puts the same tokens around a text as tokenizer.json does."""
    if (name := _class_name(settings)) not in _FRAMES_BY_CONFIG:
        return {}
    defaults = {"bos": _FRAMES_BY_CONFIG[name], "eos": False}
    return {
        f"add_{role}_token": framing.adds(role)
        for role, default in defaults.items()
        if bool(settings.get(f"add_{role}_token", default)) != framing.adds(role)
    }
