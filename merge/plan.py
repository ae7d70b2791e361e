"""Plans a merge from headers, configs and tokenizers alone, before any weight is read.

The steps: `inputs` opens the models, `vocabulary` chooses the output's tokens, `slices` lists its tensors, and
`planner` gives each a shape, a dtype and a method. This module joins them, and adds the config and the side files.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil
from upath import UPath

from graft.core.errors import Problems
from graft.core.progress import warn
from graft.core.storage import Json, free_bytes
from graft.merge.config import MergeConfig
from graft.merge.config_files import with_folders
from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.engine.tiling import choose_resources, max_passes
from graft.merge.inputs import Inputs, check_architectures, check_tokenizers, open_inputs
from graft.merge.parameters import unused_parameters
from graft.merge.planner import TensorPlanner
from graft.merge.slices import LayerOrigin, assemble
from graft.merge.tokenizer.files import merged_tokenizer_files
from graft.merge.vocabulary import Vocabulary
from graft.models import tensor_names
from graft.models.config import ModelConfig
from graft.models.layers import Layer, with_layers
from graft.models.lookup import open_model
from graft.models.tokenizer.compare import TokenizerGroup, group_tokenizers
from graft.models.tying import says_tied
from graft.models.writing.side_files import Files, licence_files, side_files
from graft.weights.remote.scratch import scratch_bytes


@dataclass(frozen=True)
class MergePlan:
    """The whole output, except for the values of its tensors."""

    inputs: Inputs
    tokenizers: list[TokenizerGroup]
    tensors: list[TensorPlan]
    config: ModelConfig  # empty when the first input is a bare file
    files: Files


def plan_merge(config: MergeConfig, pins: Mapping[str, str]) -> MergePlan:
    """Plans the merge, or reports all its problems together. `pins` maps a reference to the model to open for it."""
    with Problems() as problems:
        with problems.checking():
            for path, problem, fix in unused_parameters(config):
                problems.add(f"`{'.'.join(map(str, path))}` {problem}", fix)
        inputs = open_inputs(config, pins)
        with problems.checking():
            check_architectures(config, inputs)
        groups = group_tokenizers([m if c else None for m, c in zip(inputs.models, inputs.configs, strict=True)])
        with problems.checking():
            check_tokenizers(config, inputs, groups)
        vocabulary = Vocabulary(config.vocabulary, inputs, groups) if config.vocabulary else None
        assembly = assemble(config, inputs)
        tensors = TensorPlanner(config, inputs, vocabulary).plan(assembly.tensors)
        model_config = inputs.configs[0]
        files: Files = {}
        if model_config:
            model_config = _output_config(inputs, tensors, assembly.origins)
            model_config, tokenizer_files = merged_tokenizer_files(config, inputs, groups, vocabulary, model_config)
            files = _loader_files(inputs, vocabulary.source if vocabulary else 0) | tokenizer_files
    return MergePlan(inputs, groups, tensors, model_config, files | licence_files(inputs.models))


def _output_config(inputs: Inputs, tensors: list[TensorPlan], sliced: dict[str, list[LayerOrigin]]) -> ModelConfig:
    """Returns the first input's config, changed to describe the tensors that are written."""
    config = inputs.configs[0].without("_name_or_path")
    embedding = next((t for t in tensors if t.indexed_by_token and tensor_names.is_embedding(t.output.name)), None)
    if embedding:
        original = inputs.tensors[0].get(embedding.output.name)
        if not original or original.shape != embedding.output.shape:
            config = config.with_vocab_size(embedding.output.shape[0])
        if any(tensor_names.is_head(tensor.output.name) for tensor in tensors):
            config = config.with_tied(False)
        elif says_tied(inputs.configs[embedding.sources[0].model]) and not says_tied(config):
            config = config.with_tied(True)
    for stack, origins in (_resized_stacks(inputs, tensors) | sliced).items():
        config = with_layers(config, stack, [Layer(inputs.configs[model], layer) for model, layer in origins])

    parameters_by_dtype: Counter[str] = Counter()
    for tensor in tensors:
        parameters_by_dtype[tensor.output.dtype] += tensor.output.size
    return config.with_dtype(parameters_by_dtype.most_common(1)[0][0])


def _resized_stacks(inputs: Inputs, tensors: list[TensorPlan]) -> dict[str, list[LayerOrigin]]:
    """Finds the stacks that gained or lost whole layers because unshared tensors were kept or dropped."""
    models_by_layer: dict[str, dict[int, int]] = defaultdict(dict)
    for tensor in tensors:
        if place := tensor_names.place_of(tensor.output.name):
            models_by_layer[place.stack].setdefault(place.layer, tensor.sources[0].model)
    depths = tensor_names.stacks_of(inputs.tensors[0])
    return {
        stack: [LayerOrigin(models[layer], layer) for layer in sorted(models)]
        for stack, models in models_by_layer.items()
        if stack in depths and max(models) + 1 != depths[stack]
    }


def _loader_files(inputs: Inputs, tokenizer_source: int) -> Files:
    """Returns the first input's side files, with the processor and tokenizer code of the tokenizer's source."""
    files = side_files(inputs.models[0], tokenizer=False)
    if tokenizer_source:
        for name, file in side_files(inputs.models[tokenizer_source], tokenizer=False).items():
            if name.endswith("processor_config.json") or (name.endswith(".py") and name not in files):
                files[name] = file
    if unmerged := [name for name in files if name.endswith((".safetensors", ".bin"))]:
        warn(f"These weights are copied from {inputs.names[0]}, and are not merged: {', '.join(unmerged)}.")
    return files


def check_before_earlier_merges(merge: MergeConfig, merges: Sequence[MergeConfig]) -> None:
    """Checks a merge that reads others of its file, before those are written.

    An earlier merge that keeps its first input's shapes and tokens is checked as if it were that input.
    """
    named = {each.name: each for each in merges if each.name}

    def stand_in(reference: str) -> str | None:
        name, plus, lora = reference.partition("+")
        if name not in named:
            return reference
        earlier = named[name]
        changes_shapes = earlier.vocabulary or earlier.truncate_embeddings or earlier.unshared_tensors != "refuse"
        first = None if changes_shapes or not earlier.models else stand_in(earlier.inputs()[0])
        return first + plus + lora if first else None

    found = {reference: stand_in(reference) for reference in merge.references()}
    if all(found.values()):
        marked = with_folders(merge, {name: f"@{name}" for name in named})
        plan_merge(marked, {f"@{reference}": str(model) for reference, model in found.items()})
        return
    with Problems() as problems:
        for model in filter(None, found.values()):
            with problems.checking():
                _ = open_model(model).weights


def estimate_merge(plan: MergePlan, config: MergeConfig, out: UPath, cores: int) -> Json:
    """Returns what the merge will read, hold in memory and write, on one host."""
    tensors, inputs = plan.tensors, plan.inputs
    memory = max(choose_resources(tensor, config.memory, cores, out).bytes for tensor in tensors)
    is_remote = [bool(model.weights.remote_bytes) for model in inputs.models]
    page_cache, scratch = psutil.virtual_memory().available - memory, scratch_bytes()

    def bytes_to_read(tensor: TensorPlan) -> int:
        """A tensor's passes run back to back, so they share one read if its copies fit a cache."""
        remote = sum(source.tensor.nbytes for source in tensor.sources if is_remote[source.model])
        caches = [(tensor.input_bytes - remote, page_cache), (remote, scratch)]
        return sum(size if size <= room else size * max_passes(tensor) for size, room in caches)

    templates = list(dict.fromkeys(group.chat_template for group in plan.tokenizers if group.chat_template))
    file_bytes = sum(len(file) if isinstance(file, bytes) else file.stat().st_size for file in plan.files.values())
    return {
        "method": config.merge_method,
        "inputs": [
            {"name": name, "pinned": model.pinned, "fingerprint": model.weights.fingerprint}
            for name, model in zip(inputs.names, inputs.models, strict=True)
        ],
        "tokenizers": [
            {
                "models": [inputs.names[member] for member in group.members],
                "tokens": len(group.tokens) - group.tokens.count(None),
                "stops": group.stops,
                "chat_template": templates.index(group.chat_template) + 1 if group.chat_template else None,
            }
            for group in plan.tokenizers
        ],
        "tensors": len(tensors),
        "parameters": sum(tensor.output.size for tensor in tensors),
        "passes": max(map(max_passes, tensors)),
        "input_bytes": sum(tensor.input_bytes for tensor in tensors),
        "bytes_to_read": sum(map(bytes_to_read, tensors)),
        "output_bytes": sum(tensor.output.nbytes for tensor in tensors) + file_bytes,
        "free_bytes": free_bytes(out),
        "memory_bytes": memory,
    }
