"""A model folder whose config, tensors and tokenizer have been checked against each other."""

from dataclasses import dataclass, replace

from graft.core.errors import Problems
from graft.core.progress import warn
from graft.core.storage import Json
from graft.models.folder import Model
from graft.models.tokenizer.reader import Tokenizer, load_tokenizer
from graft.models.writing.side_files import is_falsely_tied
from graft.trainer.model.architecture import Architecture, read_architecture
from graft.trainer.model.names import HEAD, stored_tensors, weight_shapes
from graft.weights.dtypes import CONFIG_NAMES


@dataclass(frozen=True)
class StoredDecoder:
    model: Model
    architecture: Architecture
    codec: Tokenizer

    @property
    def config(self) -> Json:
        return self.model.raw_config | {"tie_word_embeddings": self.architecture.tied}


def architecture_of(model: Model) -> Architecture:
    return read_architecture(model.raw_config, f"{model.name}/config.json")


def open_decoder(model: Model) -> StoredDecoder:
    architecture = architecture_of(model)
    with Problems() as problems:
        with problems.checking():
            codec = load_tokenizer(model)
            if codec.size > architecture.vocabulary:
                cause = f"{model.name} has {codec.size:,} token ids but {architecture.vocabulary:,} embedding rows."
                problems.add(cause, "Use the tokenizer that belongs to these weights, or add tokens by `graft expand`.")
        if is_falsely_tied({"tie_word_embeddings": architecture.tied}, model.weights):
            warn(f"{model.name} says that its head is tied, but stores a different one. Treating it as untied.")
            architecture = replace(architecture, tied=False)
        _check_tensors(model, architecture, problems)
    return StoredDecoder(model, architecture, codec)


def _check_tensors(model: Model, architecture: Architecture, problems: Problems) -> None:
    shapes, found = weight_shapes(architecture), model.weights.tensors
    expected = {
        stored: shapes[name] if layer is None else shapes[name][1:]
        for stored, (name, layer) in stored_tensors(architecture).items()
    }
    faults = {
        "lacks": [name for name in expected if name not in found],
        "has no use for": [n for n in found if n not in expected and n != HEAD and not n.endswith(".inv_freq")],
        "has the wrong shape for": [
            f"{name} ({list(found[name].shape)}, not {list(shape)})"
            for name, shape in expected.items()
            if name in found and found[name].shape != shape
        ],
        "has quantized": [name for name in expected if name in found and found[name].dtype not in CONFIG_NAMES],
    }
    for fault, names in faults.items():
        if names:
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            problems.add(f"{model.name} {fault} {names[0]}{others}.", "Use the full weights that its config describes.")
