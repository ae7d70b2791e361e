"""SentencePiece's tokenizer.model: reading it, converting it, and changing its pieces."""

from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from graft.core.errors import InputError
from graft.models.folder import Model
from graft.models.tokenizer.token_strings import SPACE

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED = 1, 2, 3, 4, 5
KINDS = {1: "Unigram", 2: "BPE", 3: "word", 4: "character"}

Proto = Any  # protobuf builds the class at run time
_MESSAGES: Any = sentencepiece_model_pb2


def read_proto(model: Model) -> Proto:
    path = model.file("tokenizer.model")
    try:
        proto = _MESSAGES.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        proto = None
    if proto is None or not proto.pieces or not proto.HasField("normalizer_spec"):
        raise InputError(f"{path} is not a whole SentencePiece model.", "Download or copy it again.")
    return proto


def convert(model: Model) -> Tokenizer:
    """The tokenizer that gives the same ids as the folder's tokenizer.model."""
    proto, settings = read_proto(model), model.json("tokenizer_config.json")
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    kind = KINDS[trainer.model_type]
    if kind != "BPE" or trainer.treat_whitespace_as_suffix:
        kind += " with trailing spaces" * trainer.treat_whitespace_as_suffix
        cause = f"{model.name} has only a tokenizer.model, which is {kind}; graft converts only plain BPE."
        raise InputError(cause, "Choose a base with a BPE tokenizer, such as Llama, Mistral, Qwen or SmolLM2.")
    spellings = [piece.piece for piece in proto.pieces]
    vocabulary = {spelling: index for index, spelling in enumerate(spellings)}
    unknown = spellings[trainer.unk_id]
    tokenizer = Tokenizer(
        models.BPE(vocabulary, _merges(proto), unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
    )
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix and settings.get("legacy") is False:  # no space is put after a special token
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    elif spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    strip = [decoders.Strip(" ", left=1)] if spec.add_dummy_prefix else []
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    tokenizer.add_tokens([_added(piece) for piece in proto.pieces if piece.type in (UNKNOWN, CONTROL, USER_DEFINED)])
    before = [trainer.bos_id] if settings.get("add_bos_token", True) and trainer.bos_id >= 0 else []
    after = [trainer.eos_id] if settings.get("add_eos_token", False) and trainer.eos_id >= 0 else []
    first, second = ([*(spellings[i] for i in before), text, *(spellings[i] for i in after)] for text in ("$A", "$B"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single=first, pair=first + second, special_tokens=[(spellings[i], i) for i in {*before, *after}]
    )
    return tokenizer


def _added(piece: Proto) -> AddedToken:
    """Gemma defines runs of spaces as pieces. They are found only once the text's spaces are written as ▁."""
    defined = piece.type == USER_DEFINED
    return AddedToken(piece.piece, special=not defined, normalized=defined and SPACE in piece.piece)


def _merges(proto: Proto) -> list[tuple[str, str]]:
    """SentencePiece joins any two pieces that spell a third, best score first."""
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    # Runs of spaces share one score, and SentencePiece then takes the leftmost pair: the longest, in a run.
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))


def rewritten_proto(proto: Proto, old: Tokenizer, moved: dict[int, int], new: dict[str, bool]) -> bytes:
    """The file with the ids that `moved` keeps, then the `new` pieces, each marked as special or not."""
    changed = _MESSAGES.ModelProto()
    changed.CopyFrom(proto)
    del changed.pieces[:]
    added = old.get_added_tokens_decoder()
    for index in moved:
        if index < len(proto.pieces):
            changed.pieces.append(proto.pieces[index])
        elif index in added:
            changed.pieces.add(piece=added[index].content, type=CONTROL if added[index].special else USER_DEFINED)
        else:
            changed.pieces.add(piece=f"<unused id {index}>", type=UNUSED)
    # New merges run after all the old ones, as in tokenizer.json. Near -1e9, a step of 1 is lost in float32.
    score = np.float32(min(piece.score for piece in proto.pieces))
    for spelling, special in new.items():
        score = min(score - 1, np.nextafter(score, np.float32("-inf")))
        changed.pieces.add(piece=spelling, score=0 if special else float(score), type=CONTROL if special else NORMAL)
    trainer = changed.trainer_spec
    trainer.vocab_size = len(changed.pieces)
    for key in ("unk_id", "bos_id", "eos_id", "pad_id"):
        setattr(trainer, key, moved.get(getattr(trainer, key), -1))
    return changed.SerializeToString()
