"""A model's text decoder, with its config, tensors and tokenizer checked against each other."""

from dataclasses import dataclass, replace
from functools import cached_property

from graft.core.errors import Problems
from graft.core.progress import warn
from graft.models.architecture import Architecture
from graft.models.config import ModelConfig
from graft.models.families import FAMILIES, read_architecture, stored_layouts
from graft.models.folder import Model
from graft.models.modules import is_in_decoder
from graft.models.params import EMBEDDING, HEAD
from graft.models.rope_extension import RopeConfig, with_rope
from graft.models.stored_layout import ParamTensor, StoredTensor, TensorLayout
from graft.models.table_weights import TableWeights
from graft.models.tensor_names import is_recomputed
from graft.models.tokenizer.reader import Tokenizer, load_tokenizer
from graft.models.tying import is_tied
from graft.models.vocabulary import missing_embeddings
from graft.weights.dtypes import CONFIG_NAMES
from graft.weights.reader import Checkpoint


@dataclass(frozen=True)
class StoredDecoder:
    """A text decoder in a model's files. Its head is tied only if transformers would load it so."""

    model: Model
    architecture: Architecture
    layout: TensorLayout
    changed_config: ModelConfig | None = None  # in place of the model's own

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """The decoder's tensors by their stored names, in the order in which the model uses them."""
        return self.layout.tensors(self.architecture)

    @cached_property
    def param_tensors(self) -> dict[str, ParamTensor]:
        """Each layer's part of each parameter, by its name in `weights`, in the order in which the model uses them."""
        return self.layout.param_tensors(self.architecture)

    @cached_property
    def weights(self) -> Checkpoint:
        """The values of `param_tensors`, in the table's shapes, however the files fuse or split them."""
        return TableWeights(self.model.weights, self.architecture, self.layout)

    @cached_property
    def carried_tensors(self) -> list[str]:
        """The tensors that the decoder does not use, such as a vision tower. Every output holds them unchanged."""
        config = self.model.config
        unused = FAMILIES[self.architecture.model_type].unused(self.architecture, self.layout)
        others = (name for name in self.model.weights.tensors if name not in self.tensors)
        return [name for name in others if name.startswith(unused) or not is_in_decoder(name, config)]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.model)

    @property
    def config(self) -> ModelConfig:
        """The config to write beside `tensors`."""
        return (self.changed_config or self.model.config.settled()).with_tied(self.architecture.tie_word_embeddings)

    def with_rope(self, rope: RopeConfig | None, sequence_length: int) -> "StoredDecoder":
        """Returns the decoder with a train config's `rope`, both in its architecture and in the config to write."""
        if not rope:
            return self
        config = with_rope(self.changed_config or self.model.config.settled(), rope, sequence_length)
        architecture = replace(read_architecture(config), tie_word_embeddings=self.architecture.tie_word_embeddings)
        return replace(self, architecture=architecture, changed_config=config)


def open_decoder(model: Model, architecture: Architecture | None = None) -> StoredDecoder:
    """Opens a model's text decoder, and reports everything that does not fit together. It reads headers and no more,
    except to compare a stored head with the embedding that the config ties it to.

    A process that is given the `architecture` of an earlier call does not import transformers to read it.
    """
    architecture = architecture or read_architecture(model.config)
    with Problems() as problems:
        tied = is_tied(model.config, model.weights)
        if architecture.tie_word_embeddings and not tied:
            warn(f"{model.name} says that its head is tied, but stores a different one. Treating it as untied.")
        architecture = replace(architecture, tie_word_embeddings=tied)
        decoder = StoredDecoder(model, architecture, find_layout(model, architecture))
        with problems.checking():
            if error := missing_embeddings(model.name, decoder.tokenizer.backend.get_vocab(), architecture.vocab_size):
                raise error
        check_tensors(decoder)
    return decoder


def find_layout(model: Model, architecture: Architecture | None = None) -> TensorLayout:
    """Tells which of its type's layouts a model's files use. Without `architecture`, only the prefixes are known."""
    found, layouts = model.weights.tensors, stored_layouts(model.config)
    layouts = [layout for layout in layouts if layout.tensor_name(EMBEDDING) in found] or layouts
    if not architecture or len(layouts) == 1:
        return layouts[0]
    return min(layouts, key=lambda layout: len(found.keys() - layout.tensors(architecture).keys()))


def check_tensors(decoder: StoredDecoder) -> None:
    """Refuses a model whose tensors are not exactly those that its config describes."""
    found, expected = decoder.model.weights.tensors, decoder.tensors
    known = {*expected, *decoder.carried_tensors, decoder.layout.tensor_name(HEAD)}  # a tied head may be stored too
    present = [(found[name], tensor.shape) for name, tensor in expected.items() if name in found]
    faults = {
        "lacks": [name for name in expected if name not in found],
        "has no use for": [name for name in found if name not in known and not is_recomputed(name)],
        "has the wrong shape for": [
            f"{tensor.name} ({list(tensor.shape)}, not {list(shape)})"
            for tensor, shape in present
            if tensor.shape != shape
        ],
        "has quantized": [tensor.name for tensor, _ in present if tensor.dtype not in CONFIG_NAMES],
    }
    with Problems() as problems:
        for fault, names in faults.items():
            if names:
                others = f" and {len(names) - 1} more" if len(names) > 1 else ""
                cause = f"{decoder.model.name} {fault} {names[0]}{others}."
                problems.add(cause, "Use the full weights that its config describes. `graft inspect` says more.")
