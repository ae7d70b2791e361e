"""What in a model depends on its vocabulary: the tensors that are indexed by token, and the sizes in its config.

Every tensor with a dimension as long as the vocabulary is followed, known to be unrelated, or named as an obstacle.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from graft.core.errors import InputError
from graft.core.storage import Json
from graft.models.config import ModelConfig
from graft.models.tensor_names import is_embedding, is_head, place_of
from graft.weights.dtypes import CONFIG_NAMES
from graft.weights.header import Tensor

# Tensors whose name alone says that they are indexed by token, besides the usual embedding and head.
_INPUT = re.compile(r"(^|\.)(embed_tokens_per_layer\.weight|tid2eid)$")
_OUTPUT = re.compile(r"(^|\.)(lm_head\.(bias|logit_scale)|shared_head\.(head|output)\.weight)$")
# Other kinds of model use these names too, so they count only for a tensor with one entry for each token.
_LIKELY_INPUT = re.compile(r"((^|\.)(embed|embeddings|word_embedding|tokens_embed|tok_emb)|^transformer\.w)\.weight$")
_LIKELY_OUTPUT = re.compile(
    r"(^(head|output|decoder|proj_out|output_projection|embed_out|lm_loss|generator_lm_head|pred_layer\.proj)"
    r"|(^|\.)(unembed|output_layer|predictions|(lm_head|predictions)\.decoder|mtp\.\d+\.head))\.(weight|bias)$"
)
_ROUTING_TABLE = "tid2eid"  # the experts of each token, as integers
# Tables that are reached by arithmetic on token ids: by a hash, or by an offset from the end of the vocabulary.
_COMPUTED_INDEX = re.compile(
    r"(^|[._])e?ngram|hash_tok|(additional|new)_embedding|embed_(vision|audio)\.embedding\.weight"
)

_OTHER_MODALITY = re.compile(r"vision|visual|image|video|audio|speech|codec|talker|protein|qformer|projector|connector")
_NEVER_BY_TOKEN = re.compile(r"norm|(^|\.)ln|position|wpe|token_type|lm_head\.dense|_projection\.weight$")
_SOUNDS_BY_TOKEN = re.compile(r"tok|embed|vocab|table|lookup|logit|head\.")
_PROJECTION = re.compile(r"(attn|attention|mlp|ffn|feed_forward|mixer|moe).*(proj|dense|fc|linear|conv|c_attn|\.w\d)")
_WIDTH_KEY = re.compile(r"hidden|intermediate|d_model|n_embd|n_inner|_dim$|_rank$|experts$")

# The keys that give the length of tensors that are indexed by token, or the number of logits.
_SIZE_KEYS = (
    *("vocab_size", "_vocab_size", "n_vocab", "padded_vocab_size", "unpadded_vocab_size"),
    *("vocab_size_per_layer_input", "output_vocab_size", "decoder_vocab_size", "text_vocab_size"),
)
_UNRELATED_SIZE_KEY = re.compile(r"(type|audio|mel|vision|codebook|char|entity)_vocab_size$|divisible")
_COMPUTED_ID_KEY = re.compile(r"(vocab|token)_offset$|additional_vocab_size|vocabulary_map")


@dataclass(frozen=True)
class TokenTensor:
    """A tensor whose first axis is indexed by token id."""

    tensor: Tensor
    is_output: bool  # part of an output head, and not read at the input

    @property
    def is_routing_table(self) -> bool:
        """Whether it holds expert numbers. They can be moved or copied, but not averaged."""
        return self.tensor.name.endswith(_ROUTING_TABLE)


class VocabularyLayout:
    """The parts of one model that follow its vocabulary. It reads only the config and the tensors' headers."""

    def __init__(self, config: ModelConfig, tensors: Mapping[str, Tensor]) -> None:
        self.config, self._all_tensors = config, tensors
        self._settings = dict(_settings(config.values, self._is_text_section))
        stated = (value for key, value in self._settings.items() if _last_part(key) in _SIZE_KEYS)
        self.sizes: set[int] = {size for size in (config.vocab_size, *stated) if type(size) is int and size > 0}
        found = filter(None, map(self._as_token_tensor, tensors.values()))
        self.tensors: dict[str, TokenTensor] = {each.tensor.name: each for each in found}

    @cached_property
    def embedding(self) -> str | None:
        """The name of the decoder's own embedding. Draft (MTP) layers may have theirs too."""
        return self._main_matrix(is_output=False)

    @cached_property
    def head(self) -> str | None:
        """The name of the decoder's own output head, if one is stored."""
        return self._main_matrix(is_output=True)

    @property
    def num_embeddings(self) -> int | None:
        """The length of the embedding, which every token id must be below."""
        return self.tensors[self.embedding].tensor.shape[0] if self.embedding else None

    def require_resizable(self, model: str) -> None:
        """Refuses a model with a tensor or a setting that would be wrong once tokens are added, moved or removed."""
        if obstacles := list(self._obstacles()):
            others = f" There are {len(obstacles) - 1} more such tensors or settings." if len(obstacles) > 1 else ""
            cause, fix = obstacles[0]
            raise InputError(f"graft cannot change the vocabulary of {model}: {cause}.{others}", fix)

    def new_length(self, old_length: int, vocab_size: int, num_tokens: int) -> int:
        """The length that a tensor or a size in the config gets. One that left out the padding still does."""
        if old_length >= (self.config.vocab_size or 0):
            return vocab_size
        return min(vocab_size, max(old_length, num_tokens))

    def resize_config(self, config: ModelConfig, vocab_size: int, num_tokens: int) -> ModelConfig:
        """Sets every vocabulary size in `config`, which is this model's or was made from it."""

        def resized(values: Json) -> Json:
            changed = dict(values)
            for key, value in values.items():
                if isinstance(value, dict) and self._is_text_section(key, value):
                    changed[key] = resized(value)
                elif key in _SIZE_KEYS and type(value) is int and value > 0:
                    changed[key] = self.new_length(value, vocab_size, num_tokens)
            return changed

        config = replace(config, values=resized(config.values)).with_vocab_size(vocab_size)
        is_per_layer = any("embed_tokens_per_layer" in name for name in self.tensors)
        if is_per_layer and "vocab_size_per_layer_input" not in config.text.values:
            config = config.with_text_values({"vocab_size_per_layer_input": vocab_size})
        return config

    def _is_text_section(self, key: str, section: Json) -> bool:
        """Whether a section of the config is about the text's vocabulary, and not about one of its own."""
        has_same_size = section.get("vocab_size") in (None, self.config.vocab_size)
        return has_same_size and key not in ("quantization_config", "vocabulary_map") and not is_other_modality(key)

    def _as_token_tensor(self, tensor: Tensor) -> TokenTensor | None:
        name = tensor.name
        if not tensor.shape or _OTHER_MODALITY.search(name):
            return None
        has_length = tensor.shape[0] in self.sizes
        if is_embedding(name) or _INPUT.search(name) or (has_length and _LIKELY_INPUT.search(name)):
            return TokenTensor(tensor, is_output=False)
        if is_head(name) or _OUTPUT.search(name) or (has_length and _LIKELY_OUTPUT.search(name)):
            return TokenTensor(tensor, is_output=True)
        if has_length and name.endswith("lm_head.weight"):  # a draft layer's own
            return TokenTensor(tensor, is_output=True)
        return None

    def _main_matrix(self, is_output: bool) -> str | None:
        names = [
            name
            for name, each in self.tensors.items()
            if each.is_output == is_output and len(each.tensor.shape) == 2 and not each.is_routing_table
        ]
        own = [name for name in names if not place_of(name) and not re.search("mtp|per_layer", name)]
        return max(own, key=lambda name: self.tensors[name].tensor.shape[0], default=None)

    def _obstacles(self) -> Iterator[tuple[str, str]]:
        """Yields a cause and a fix for each thing that cannot follow the vocabulary."""
        keep = "Keep the model's vocabulary as it is, or choose another model."
        for key, value in _settings(self.config.values, lambda key, section: key != "vocabulary_map"):
            if value and _COMPUTED_ID_KEY.search(_last_part(key)):
                yield f"`{key}` in its config.json fixes where some token ids lie", keep
        for key, value in self._settings.items():
            is_known = _last_part(key) in _SIZE_KEYS or _UNRELATED_SIZE_KEY.search(key)
            if "vocab" in _last_part(key) and type(value) is int and value in self.sizes and not is_known:
                yield f"graft does not know what `{key}` in its config.json counts", keep
        for name, tensor in self._all_tensors.items():
            if name in self.tensors:
                if tensor.dtype not in CONFIG_NAMES and not self.tensors[name].is_routing_table:
                    yield f"{name} is stored as {tensor.dtype}", "Use the unquantized model."
                elif tensor.shape[0] not in self.sizes:
                    cause = f"{name} has the shape {list(tensor.shape)}, but vocab_size is {self.config.vocab_size}"
                    yield cause, f"Check that config.json belongs to these weights. If it does: {keep}"
            elif _COMPUTED_INDEX.search(name):
                yield f"the index into {name} is computed from token ids", keep
            elif re.search(r"(^|\.)(lm_head|embed_tokens)\.(q?weight[._]|q?scales?$|qweight$)", name):
                yield f"{name} belongs to a quantized embedding or head", "Use the unquantized model."
            elif (sizes := self.sizes.intersection(tensor.shape)) and not self._is_unrelated(name, sizes):
                yield f"{name} has the shape {list(tensor.shape)}, so it may be indexed by token", keep

    def _is_unrelated(self, name: str, sizes: set[int]) -> bool:
        """Whether a tensor has a dimension as long as the vocabulary only by chance."""
        if _OTHER_MODALITY.search(name) or _NEVER_BY_TOKEN.search(name):
            return True
        if _SOUNDS_BY_TOKEN.search(name):
            return False
        widths = {value for key, value in self._settings.items() if _WIDTH_KEY.search(key) and type(value) is int}
        return bool(_PROJECTION.search(name)) or sizes <= widths


def is_other_modality(name: str) -> bool:
    """Whether a tensor or a section of a config is for images or sound, which have vocabularies of their own."""
    return bool(_OTHER_MODALITY.search(name))


def missing_embeddings(
    model: str, ids: Mapping[str, int], count: int, media_tokens: Collection[str] = (), of: str = "the model"
) -> InputError | None:
    """The error for a tokenizer with ids that `count` embeddings do not reach, or None if they reach all.

    `media_tokens` need no embedding. `of` names what has the embeddings, such as one tensor.
    """
    beyond = [token for token, index in ids.items() if index >= count and token not in media_tokens]
    if not beyond:
        return None
    first = min(beyond, key=ids.__getitem__)
    return InputError(
        f"The tokenizer of {model} has {len(beyond):,} ids with no embedding, first {first!r}: "
        f"{of} has only {count:,} embeddings.",
        "Use the tokenizer files that belong to these weights.",
    )


def _settings(values: Json, enters: Callable[[str, Json], bool], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields a config's settings by their dotted keys, with those of each section that `enters` accepts."""
    for key, value in values.items():
        yield prefix + key, value
        if isinstance(value, dict) and enters(key, value):
            yield from _settings(value, enters, f"{prefix}{key}.")


def _last_part(key: str) -> str:
    return key.rpartition(".")[2]
