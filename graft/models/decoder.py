"""A model's text decoder, with its config, tensors and tokenizer checked against each other."""

from dataclasses import dataclass, replace
from functools import cached_property

from graft.core.errors import Problems
from graft.core.progress import warn
from graft.models.architecture import Architecture
from graft.models.config import ModelConfig
from graft.models.families import WRAPPERS, read_architecture
from graft.models.folder import Model
from graft.models.modules import is_in_decoder
from graft.models.params import EMBEDDING, HEAD, PLAIN_LAYOUTS, ParamTensor, TensorLayout
from graft.models.tensor_names import is_recomputed
from graft.models.tokenizer.reader import Tokenizer, load_tokenizer
from graft.models.tying import is_tied
from graft.models.vocabulary import missing_embeddings
from graft.weights.dtypes import CONFIG_NAMES


@dataclass(frozen=True)
class StoredDecoder:
    """A text decoder in a model's files. Its head is tied only if transformers would load it so."""

    model: Model
    architecture: Architecture
    layout: TensorLayout

    @cached_property
    def tensors(self) -> dict[str, ParamTensor]:
        """The decoder's tensors by their stored names, in the order in which the model uses them."""
        return self.layout.tensors(self.architecture)

    @cached_property
    def carried_tensors(self) -> list[str]:
        """The tensors of a wrapper's other modules, such as its vision tower. Every output holds them unchanged."""
        config = self.model.config
        return [name for name in self.model.weights.tensors if not is_in_decoder(name, config)]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.model)

    @property
    def config(self) -> ModelConfig:
        """The config to write beside `tensors`."""
        return self.model.config.settled().with_tied(self.architecture.tie_word_embeddings)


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
        decoder = StoredDecoder(model, architecture, find_layout(model))
        with problems.checking():
            if error := missing_embeddings(model.name, decoder.tokenizer.backend.get_vocab(), architecture.vocab_size):
                raise error
        check_tensors(decoder)
    return decoder


def find_layout(model: Model) -> TensorLayout:
    """Tells, by the name of the embedding, which of its type's layouts a model's files use."""
    wrapper = WRAPPERS.get(model.config.model_type or "")
    layouts = wrapper.layouts if wrapper else PLAIN_LAYOUTS
    return next((layout for layout in layouts if layout.tensor_name(EMBEDDING) in model.weights.tensors), layouts[0])


def check_tensors(decoder: StoredDecoder) -> None:
    """Refuses a model whose tensors are not exactly those that its config describes."""
    found, expected = decoder.model.weights.tensors, decoder.tensors
    known = {*expected, *decoder.carried_tensors, decoder.layout.tensor_name(HEAD)}  # a tied head may be stored too
    present = [(found[name], part.param.tensor_shape) for name, part in expected.items() if name in found]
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
