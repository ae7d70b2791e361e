"""Converts the older formats for a model with no tokenizer.json, and edits SentencePiece's tokenizer.model."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from graft.core.errors import InputError
from graft.models.tokenizer.class_defaults import tokenizer_class_name
from graft.models.tokenizer.files import (
    ADDED_TOKENS,
    MERGES_TXT,
    SENTENCEPIECE_MODEL,
    SPECIAL_TOKENS_MAP,
    TEKKEN_JSON,
    TOKENIZER_CONFIG,
    VOCAB_JSON,
    TokenizerFiles,
)
from graft.models.tokenizer.token_strings import SPACE
from graft.models.transformers_api import import_transformers, quiet_transformers

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5  # SentencePiece's types of piece
_MODEL_TYPES = {1: "Unigram", 2: "BPE", 3: "word", 4: "character"}

Proto = Any  # protobuf builds the class at run time
_MESSAGES: Any = sentencepiece_model_pb2


def convert_vocab_and_merges(files: TokenizerFiles) -> Tokenizer:
    """Has transformers build the tokenizer from vocab.json and merges.txt. Its class says how to split text."""
    transformers, name = import_transformers(), tokenizer_class_name(files)
    cause = f"{files.model.name} has no tokenizer.json, and transformers cannot convert its {VOCAB_JSON}"
    fix = f"Copy in its tokenizer.json. Or check {MERGES_TXT}, and `tokenizer_class` in {TOKENIZER_CONFIG}."
    with quiet_transformers(), tempfile.TemporaryDirectory() as folder:
        tokenizer_class = getattr(transformers, name, None) if name else None
        if getattr(tokenizer_class, "vocab_files_names", {}).get("merges_file") != MERGES_TXT:
            raise InputError(f"{cause} without a class that reads it, such as GPT2Tokenizer.", fix)
        if not files.has(MERGES_TXT):
            raise InputError(f"{cause} without {MERGES_TXT}.", fix)
        # The model may be in a bucket, and transformers reads only local folders.
        for file in filter(files.has, (VOCAB_JSON, MERGES_TXT, TOKENIZER_CONFIG, SPECIAL_TOKENS_MAP, ADDED_TOKENS)):
            Path(folder, file).write_bytes(files.read(file))
        try:
            loaded = getattr(transformers, str(name)).from_pretrained(
                folder, local_files_only=True, trust_remote_code=False
            )
            return loaded.backend_tokenizer
        except Exception as error:  # the tokenizers library raises nothing narrower
            raise InputError(f"{cause}: {error}.", fix) from None


def convert_tekken(files: TokenizerFiles) -> Tokenizer:
    """Has transformers build the tokenizer from Mistral's tekken.json. Like Mistral's own, it starts with BOS."""
    import_transformers()
    with quiet_transformers(), tempfile.TemporaryDirectory() as folder:
        from transformers.integrations.mistral.tokenizer import MistralConverter

        (path := Path(folder, TEKKEN_JSON)).write_bytes(files.read(TEKKEN_JSON))
        try:
            tokenizer = MistralConverter(str(path)).converted()
            start = [("<s>", tokenizer.get_vocab()["<s>"])]
        except Exception as error:  # an older file needs the package mistral-common, and a damaged one raises anything
            cause = f"{files.model.name} has no tokenizer.json, and transformers cannot convert its {TEKKEN_JSON}"
            reason = " ".join(str(error).split())[:200].rstrip(".")
            raise InputError(f"{cause}: {reason}.", "Copy in the tokenizer.json of its base model.") from None
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", start)
    return tokenizer


def read_proto(files: TokenizerFiles) -> Proto:
    """Parses tokenizer.model."""
    try:
        proto = _MESSAGES.ModelProto.FromString(files.read(SENTENCEPIECE_MODEL))
    except DecodeError:
        proto = None
    if proto is None or not proto.pieces or not proto.HasField("normalizer_spec"):
        cause = f"{files.model.file(SENTENCEPIECE_MODEL)} is not a whole SentencePiece model."
        raise InputError(cause, "Download or copy it again.")
    return proto


def convert_sentencepiece(files: TokenizerFiles) -> Tokenizer:
    """Builds the tokenizer that gives the same ids as SentencePiece gives with tokenizer.model.

    transformers derives the merges. The steps around them are set here, for two reasons. Its LlamaTokenizer ignores
    the file's normalizer settings, and so gives other ids, as for a text that starts with a space. And token caches
    are keyed by this exact definition, so stored runs depend on it.
    """
    proto = read_proto(files)
    trainer = proto.trainer_spec
    kind = _MODEL_TYPES[trainer.model_type]
    if trainer.treat_whitespace_as_suffix:
        kind += " with trailing spaces"
    if kind != "BPE":
        cause = f"{files.model.name} has only a tokenizer.model, which is {kind}; graft converts only plain BPE."
        raise InputError(cause, "Choose a base with a BPE tokenizer, such as Llama, Mistral, Qwen or SmolLM2.")
    vocab = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == NORMAL}
    generate_merges = import_transformers().tokenization_utils_base.generate_merges
    merges = generate_merges({piece: vocab[piece] for piece in scores}, scores)
    unknown = proto.pieces[trainer.unk_id].piece
    tokenizer = Tokenizer(
        models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
    )
    _set_normalization(tokenizer, proto.normalizer_spec, legacy=files.tokenizer_config.get("legacy") is not False)
    tokenizer.add_tokens([_added(piece) for piece in proto.pieces if piece.type in (UNKNOWN, CONTROL, USER_DEFINED)])
    tokenizer.post_processor = _post_processor(proto, files.tokenizer_config)
    return tokenizer


def _set_normalization(tokenizer: Tokenizer, spec: Proto, legacy: bool) -> None:
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix and legacy:
        steps.append(normalizers.Prepend(SPACE))
    elif spec.add_dummy_prefix:  # no space is put after a special token
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    strip = [decoders.Strip(" ", left=1)] if spec.add_dummy_prefix else []
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )


def _added(piece: Proto) -> AddedToken:
    """The added token for a piece. Gemma defines runs of ▁, which match only after the text is normalized."""
    defined = piece.type == USER_DEFINED
    return AddedToken(piece.piece, special=not defined, normalized=defined and SPACE in piece.piece)


def _post_processor(proto: Proto, settings: Mapping[str, Any]) -> processors.TemplateProcessing:
    trainer = proto.trainer_spec
    before = [trainer.bos_id] if settings.get("add_bos_token", True) and trainer.bos_id >= 0 else []
    after = [trainer.eos_id] if settings.get("add_eos_token", False) and trainer.eos_id >= 0 else []
    pieces = {index: proto.pieces[index].piece for index in {*before, *after}}
    first, second = ([*map(pieces.get, before), text, *map(pieces.get, after)] for text in ("$A", "$B"))
    special_tokens = [(piece, index) for index, piece in pieces.items()]
    return processors.TemplateProcessing(single=first, pair=first + second, special_tokens=special_tokens)


def edit_proto(proto: Proto, old: Tokenizer, new_ids: Mapping[int, int], new_pieces: Mapping[str, bool]) -> bytes:
    """A tokenizer.model with the old ids in `new_ids`, and then `new_pieces`, each marked as special or not."""
    changed = _MESSAGES.ModelProto()
    changed.CopyFrom(proto)
    del changed.pieces[:]
    added = old.get_added_tokens_decoder()
    for index in new_ids:
        if index < len(proto.pieces):
            changed.pieces.append(proto.pieces[index])
        elif index in added:
            changed.pieces.add(piece=added[index].content, type=CONTROL if added[index].special else USER_DEFINED)
        else:
            changed.pieces.add(piece=f"<unused id {index}>", type=UNUSED)
    # New merges run after all the old ones, as in tokenizer.json. Near -1e9, a step of 1 is lost in float32.
    score = np.float32(min(piece.score for piece in proto.pieces))
    for piece, special in new_pieces.items():
        score = min(score - 1, np.nextafter(score, np.float32("-inf")))
        changed.pieces.add(piece=piece, score=0 if special else float(score), type=CONTROL if special else NORMAL)
    trainer = changed.trainer_spec
    trainer.vocab_size = len(changed.pieces)
    for key in ("unk_id", "bos_id", "eos_id", "pad_id"):
        setattr(trainer, key, new_ids.get(getattr(trainer, key), -1))
    return changed.SerializeToString()
