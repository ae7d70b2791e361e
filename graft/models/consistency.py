"""Checks that a model's tensors, config and tokenizer agree. It reads no values, and does not import transformers.

`graft inspect` makes this check of any model, and every command makes it of the model that it writes.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace

from graft.core.errors import InputError
from graft.models import tensor_names
from graft.models.architecture import Architecture
from graft.models.config import CONFIG_FILE, ModelConfig, is_token_id_key
from graft.models.families import FAMILIES, WRAPPERS, stored_layouts
from graft.models.layers import layer_count_problems
from graft.models.params import EMBEDDING, HEAD
from graft.models.tokenizer.files import GENERATION_CONFIG, TokenizerFiles, as_ids
from graft.models.transformers_api import MAX_LAYERS
from graft.models.tying import may_be_tied
from graft.models.vocabulary import TokenTensor, VocabularyLayout, missing_embeddings
from graft.weights.dtypes import CONFIG_NAMES
from graft.weights.header import Tensor

Tensors = Mapping[str, Tensor]

_OWN_CONFIG = "Use the config.json that was saved with these weights."
_OWN_WEIGHTS = "Use all the weights, and the config.json that was saved with them."
_MEDIA = ("image_token", "video_token", "audio_token")
_SIZE_KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# The types whose tensors follow from sizes and biases alone. Others need transformers, so `open_decoder` checks them.
CHECKED_TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text")
# What a family reads beside sizes and biases. None of it changes a tensor's name or shape.
_SHAPELESS_SETTINGS = {
    **dict.fromkeys(("layer_types", "sliding_window", "attn_logit_softcapping", "final_logit_softcapping")),
    **dict.fromkeys(("max_position_embeddings", "rms_norm_eps", "query_pre_attn_scalar"), 1),
    **dict.fromkeys(("hidden_act", "hidden_activation"), "silu"),
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
}


@dataclass(frozen=True)
class Mismatch:
    """One way in which a model's files disagree."""

    kind: str  # of `graft inspect`'s findings
    cause: str
    fix: str


def find_mismatches(tensors: Tensors, config: ModelConfig, tokenizer: TokenizerFiles | None) -> list[Mismatch]:
    """Returns every mismatch of a model. Without `tokenizer`, only the tensors and the config are compared."""
    vocabulary = _Vocabulary(config, tensors)
    sizes = list(_vocab_sizes(vocabulary))
    is_embedder = tokenizer is not None and tokenizer.has("modules.json")  # sentence-transformers loads no head
    found = [*sizes, *(() if is_embedder else _missing_head(vocabulary, tensors))]
    if table := vocabulary.table_for_ids:
        found += _tokenizer_ids(table, tokenizer) if tokenizer else ()
        found += _config_ids(table, vocabulary, tokenizer)
    layers = [Mismatch("layers", cause, _OWN_WEIGHTS) for cause in layer_count_problems(config, tensors)]
    return found + (layers or list(_names_and_shapes(tensors, config, check_vocab_axis=not sizes)))


def embedding_count(tensors: Tensors, config: ModelConfig) -> int | None:
    """Returns how many tokens the embedding has room for. Of several embeddings, the largest counts."""
    return max((tensor.shape[0] for tensor in _Vocabulary(config, tensors).embeddings), default=None)


class _Vocabulary:
    """The tensors of a model that are indexed by the tokenizer's ids."""

    def __init__(self, config: ModelConfig, tensors: Tensors) -> None:
        self.config, self.layout = config, VocabularyLayout(config, tensors)
        # Quantized codes may be flattened, and the depth decoder of a speech model has a vocabulary of its own.
        self.tables: list[TokenTensor] = [
            each
            for name, each in self.layout.tensors.items()
            if "depth_decoder" not in name and (each.tensor.shape[1:] != (1,) or each.is_routing_table)
        ]
        self.inputs = [each.tensor for each in self.tables if not each.is_output]
        self.embeddings = [
            tensor
            for tensor in self.inputs
            if not tensor_names.place_of(tensor.name) and not re.search("mtp|per_layer", tensor.name)
        ]
        # As in a translation model, whose source and target languages may each have their own.
        self.may_be_several = len(self.embeddings) > 1 or config.is_encoder_decoder

    @property
    def table_for_ids(self) -> Tensor | None:
        """The shortest tensor in which each token is looked up."""
        if self.may_be_several or not self.embeddings:
            return max(self.embeddings, key=_length, default=None)
        if self.config.text.model_type == "gemma3n_text":  # it skips the per-layer table for the ids beyond it
            return self.embeddings[0]
        return min([*self.embeddings, *self.inputs], key=_length)


def _length(tensor: Tensor) -> int:
    return tensor.shape[0]


def _generates(config: ModelConfig) -> bool:
    endings = ("ForCausalLM", "LMHeadModel", *(["ForConditionalGeneration"] if config.is_wrapper else []))
    return any(name.endswith(endings) for name in config.architectures)


def _vocab_sizes(vocabulary: _Vocabulary) -> Iterator[Mismatch]:
    """Checks that each tensor that is indexed by token has a length that the config states."""
    config, layout = vocabulary.config, vocabulary.layout
    if config.vocab_size is None or not vocabulary.embeddings:
        return
    tables = [each.tensor for each in vocabulary.tables]
    stated = [tensor for tensor in tables if _length(tensor) in layout.sizes]
    if vocabulary.may_be_several and stated:
        return
    has_stated_head = any(tensor.name == layout.head for tensor in stated)

    def is_right(tensor: Tensor) -> bool:
        is_embedding = tensor in vocabulary.embeddings
        if _length(tensor) < (config.vocab_size or 0):
            return tensor in stated and not is_embedding
        # Mllama has more embeddings than logits, and a model's own code may pad its vocabulary.
        return tensor in stated or (is_embedding and has_stated_head) or _has_own_code(config)

    if wrong := next((tensor for tensor in tables if not is_right(tensor)), None):
        cause = f"config.json has vocab_size {config.vocab_size:,}, but {wrong.name} holds {_length(wrong):,} tokens."
        yield Mismatch("vocab-size", cause, _OWN_CONFIG)


def _missing_head(vocabulary: _Vocabulary, tensors: Tensors) -> Iterator[Mismatch]:
    config = vocabulary.config
    has_head = vocabulary.layout.head or any("head" in name or "output_proj" in name for name in tensors)
    if _generates(config) and not may_be_tied(config) and vocabulary.embeddings and not has_head:
        cause = "config.json does not tie the head, but no head is stored, so a loader makes a random one."
        yield Mismatch("tied", cause, "If the model was trained tied, set `tie_word_embeddings` to true.")


def _tokenizer_ids(table: Tensor, files: TokenizerFiles) -> Iterator[Mismatch]:
    if not files.vocabulary_file:
        return
    count, tokens = _length(table), files.with_added_tokens(files.parse_vocabulary())
    beyond = {token: index for index, token in enumerate(tokens[count:], count) if token is not None}
    if error := missing_embeddings(files.model.name, beyond, count, files.media_tokens, of=table.name):
        yield Mismatch("token-ids", error.cause, error.mend)


def _config_ids(table: Tensor, vocabulary: _Vocabulary, files: TokenizerFiles | None) -> Iterator[Mismatch]:
    """Checks the ids that the configs state. A placeholder for an image or a sound needs no embedding."""
    config, count = vocabulary.config, _length(table)
    sections = [(CONFIG_FILE, config.values), (CONFIG_FILE, config.text.values)]
    if files:
        sections.insert(0, (GENERATION_CONFIG, files.generation_config))
    # A model that writes no text reads only its padding id. SigLIP's other ids are CLIP's, and beyond its vocabulary.
    reads_ids = _generates(config) or vocabulary.layout.head or not config.architectures
    causes = [
        f"{file} gives `{key}` the id {index}, beyond the {count:,} embeddings."
        for file, settings in sections
        for key, value in settings.items()
        if is_token_id_key(key) and not key.startswith(_MEDIA) and (reads_ids or key == "pad_token_id")
        for index in as_ids(value)
        if type(index) is int and index >= count
    ]
    for cause in dict.fromkeys(causes):
        yield Mismatch("token-ids", cause, "Set it to the id that the tokenizer gives that token.")


def _names_and_shapes(tensors: Tensors, config: ModelConfig, check_vocab_axis: bool) -> Iterator[Mismatch]:
    """Compares the text decoder with its family's table. A missing head has a check of its own."""
    wrapper = WRAPPERS.get(config.model_type or "")
    layouts = stored_layouts(config)
    architecture = _architecture(config.text if wrapper else config)
    if not architecture or config.quantization or _has_own_code(config):
        return
    tables = {layout: layout.tensors(architecture) for layout in layouts}
    layout = max(layouts, key=lambda each: len(tables[each].keys() & tensors.keys()))
    expected = {name: tensor.shape for name, tensor in tables[layout].items()}
    present = [tensors[name] for name in expected if name in tensors]
    if not present or any(tensor.dtype not in CONFIG_NAMES for tensor in present):
        return  # in another program's format, such as Mistral's own or MLX
    by_token = layout.tensor_name(EMBEDDING), layout.tensor_name(HEAD)
    other_layouts = {name for table in tables.values() for name in table}

    def is_stray(name: str) -> bool:
        """A tensor that a loader would skip, though it is part of a decoder. A value head or the like is not one."""
        place = tensor_names.place_of(name)
        in_layer = place and place.stack == f"{layout.decoder_prefix}layers" and place.layer < len(architecture.layers)
        return name not in expected and not tensor_names.is_recomputed(name) and bool(in_layer or name in other_layouts)

    def has_wrong_shape(tensor: Tensor) -> bool:
        first_axis = 1 if tensor.name in by_token and not check_vocab_axis else 0
        return tensor.shape[first_axis:] != expected[tensor.name][first_axis:]

    faults = {
        "The weights lack {}, which config.json implies.": [
            name for name in expected if name not in tensors and name != layout.tensor_name(HEAD)
        ],
        "config.json has no place for {}.": list(filter(is_stray, tensors)),
        "config.json implies another shape for {}.": [
            f"{tensor.name} ({list(expected[tensor.name])}, not {list(tensor.shape)})"
            for tensor in filter(has_wrong_shape, present)
        ],
    }
    for cause, names in faults.items():
        if names:
            listed = f"{names[0]} and {len(names) - 1:,} more" if len(names) > 1 else names[0]
            yield Mismatch("tensors", cause.format(listed), _OWN_WEIGHTS)


def _has_own_code(config: ModelConfig) -> bool:
    auto_map = config.values.get("auto_map")
    return isinstance(auto_map, dict) and any(key.startswith("AutoModel") for key in auto_map)


def _architecture(config: ModelConfig) -> Architecture | None:
    """Returns an architecture with the right names and shapes, head included. Its other settings mean nothing."""
    family = FAMILIES.get(config.model_type or "")
    sizes = {key: config.get(key) for key in _SIZE_KEYS}
    if not family or config.model_type not in CHECKED_TYPES or config.get("per_layer_config"):
        return None
    settings = SimpleNamespace(
        **_SHAPELESS_SETTINGS,
        **sizes,
        model_type=config.model_type,
        num_key_value_heads=config.get("num_key_value_heads") or sizes["num_attention_heads"],
        head_dim=config.get("head_dim"),
        attention_bias=config.get("attention_bias"),
        mlp_bias=config.get("mlp_bias"),
        tie_word_embeddings=False,
    )
    if type(settings.num_hidden_layers) is not int or settings.num_hidden_layers > MAX_LAYERS:
        return None
    try:
        return family.read(settings)
    except InputError:  # sizes that graft cannot run, such as an odd head_dim
        return None
