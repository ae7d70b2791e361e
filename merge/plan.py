"""Plans a merge from headers, configs and tokenizers alone, before any weight is read.

The steps: `inputs` opens the models, `vocabulary` chooses the output's tokens, `slices` lists its tensors, and
`planner` gives each a shape, a dtype and a method. This module joins them, and adds the config and the side files.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import psutil
from upath import UPath

from graft.core.errors import InputError, Problems
from graft.core.storage import Json, free_bytes
from graft.merge.compatibility import check_architectures, check_tokenizers
from graft.merge.config import MergeConfig
from graft.merge.config_files import with_folders
from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.engine.tiling import choose_resources, max_passes
from graft.merge.inputs import Inputs, open_inputs
from graft.merge.parameters import check_filters, unused_parameters
from graft.merge.planner import TensorPlanner
from graft.merge.slices import LayerOrigin, assemble
from graft.merge.tokenizer.files import merged_tokenizer_files
from graft.merge.vocabulary import Vocabulary
from graft.models import tensor_names
from graft.models.config import TEXT_SECTION, ModelConfig
from graft.models.lookup import open_model
from graft.models.restacking import Layer, Source, with_draft_layers, with_layers
from graft.models.rope_extension import with_extended_rope_of
from graft.models.tokenizer.compare import TokenizerGroup, group_tokenizers
from graft.models.tying import says_tied
from graft.models.writing.self_check import check_output
from graft.models.writing.side_files import Files, content, licence_files, side_files
from graft.weights.remote.scratch import scratch_bytes

PLAN_BYTES = 3000  # for each tensor


@dataclass(frozen=True)
class MergePlan:
    """The whole output, except for the values of its tensors."""

    inputs: Inputs
    tokenizers: list[TokenizerGroup]
    tensors: list[TensorPlan]
    config: ModelConfig  # empty when the first input is a bare file
    files: Files
    vocabulary: Vocabulary | None

    def with_parameters_of(self, config: MergeConfig) -> "MergePlan":
        """Returns the plan of a config that differs from this one's only in the values of its parameters."""
        planner = TensorPlanner(config, self.inputs, self.vocabulary)
        return replace(self, tensors=planner.plan(assemble(config, self.inputs).tensors))

    @property
    def bytes_held(self) -> int:
        """Estimates the memory that the plan takes, with the inputs' headers and the record of the work."""
        return PLAN_BYTES * len(self.tensors)


def plan_merge(config: MergeConfig, pins: Mapping[str, str]) -> MergePlan:
    """Plans the merge, or reports all its problems together. `pins` maps a reference to the model to open for it."""
    with Problems() as problems:
        with problems.checking():
            for path, problem, fix, _ in unused_parameters(config):
                problems.add(f"`{'.'.join(map(str, path))}` {problem}", fix)
        inputs = open_inputs(config, pins)
        with problems.checking():
            check_architectures(config, inputs)
        groups = group_tokenizers([m if c else None for m, c in zip(inputs.models, inputs.configs, strict=True)])
        with problems.checking():
            check_tokenizers(config, inputs, groups)
        vocabulary = Vocabulary(config.vocabulary, inputs, groups) if config.vocabulary else None
        assembly = assemble(config, inputs)
        with problems.checking():
            check_filters(config, {name for each in assembly.tensors for name in (each.name, *each.input_names)})
        tensors = TensorPlanner(config, inputs, vocabulary).plan(assembly.tensors)
        model_config = inputs.configs[0]
        files: Files = {}
        if model_config:
            model_config = _with_output_layers(inputs, tensors, assembly.origins)
            others = zip(inputs.names[1 : inputs.num_merged], inputs.configs[1:], strict=False)
            model_config = with_extended_rope_of(model_config, dict(others))
            model_config = _with_output_tensors(model_config, inputs, tensors, vocabulary)
            model_config, tokenizer_files = merged_tokenizer_files(config, inputs, groups, vocabulary, model_config)
            files = _loader_files(inputs, vocabulary.source if vocabulary else 0) | tokenizer_files
    check_output([tensor.output for tensor in tensors], files, model_config)
    return MergePlan(inputs, groups, tensors, model_config, files | licence_files(inputs.models), vocabulary)


def _with_output_layers(inputs: Inputs, tensors: list[TensorPlan], sliced: dict[str, list[LayerOrigin]]) -> ModelConfig:
    """Returns the first input's config, changed to describe the layers that are written."""
    sources = list(map(Source, inputs.configs, inputs.tensors))
    config = inputs.configs[0]
    givers = {model for origins in sliced.values() for model, _ in origins}
    if givers and all(source.model != 0 for tensor in tensors for source in tensor.sources):
        config = _with_positions_of(config, inputs.configs[min(givers)])
    drafts = [tensor for tensor in tensors if tensor.sources[0].tensor.name in inputs.drafts[tensor.sources[0].model]]
    for stack, origins in (_resized_stacks(inputs, tensors) | sliced).items():
        first = sources[0] = Source(config, inputs.tensors[0])
        config = with_layers(first, stack, [Layer(sources[model], layer) for model, layer in origins])
    return with_draft_layers(config, inputs.configs[drafts[0].sources[0].model] if drafts else None)


def _with_positions_of(config: ModelConfig, giver: ModelConfig) -> ModelConfig:
    """Takes the position encoding from the model that gives the layers. It is for a base that is in no slice."""
    if not giver or giver.text.model_type != config.text.model_type:
        return config

    def is_positional(key: str) -> bool:
        return "rope" in key.split("_") or "rotary" in key or key.endswith("max_position_embeddings")

    values = {key: value for key, value in config.text.values.items() if not is_positional(key)}
    values |= {key: value for key, value in giver.text.values.items() if is_positional(key)}
    if values == config.text.values:
        return config
    return config.with_values({TEXT_SECTION: values}) if config.is_wrapper else ModelConfig(values, config.source)


def _with_output_tensors(
    config: ModelConfig, inputs: Inputs, tensors: list[TensorPlan], vocabulary: Vocabulary | None
) -> ModelConfig:
    """Sets the vocabulary sizes, the tying of the head and the dtype, and removes the path of the first input."""
    config = config.without_paths()
    first = inputs.vocabularies[0]
    if embedding := next((t for t in tensors if t.output.name == first.embedding), None):
        size = embedding.output.shape[0]
        if size != first.num_embeddings or (vocabulary and vocabulary.moves_tokens):
            config = first.resize_config(config, size, len(vocabulary.tokens) if vocabulary else size)
        if any(tensor_names.is_head(tensor.output.name) for tensor in tensors):
            config = config.with_tied(False)
        elif says_tied(inputs.configs[embedding.sources[0].model]) and not says_tied(config):
            config = config.with_tied(True)

    parameters_by_dtype: Counter[str] = Counter()
    for tensor in tensors:
        parameters_by_dtype[tensor.output.dtype] += tensor.output.size
    return config.with_dtype(parameters_by_dtype.most_common(1)[0][0])


def _resized_stacks(inputs: Inputs, tensors: list[TensorPlan]) -> dict[str, list[LayerOrigin]]:
    """Finds the stacks that gained or lost whole layers because unshared tensors were kept or dropped."""
    models_by_layer: dict[str, dict[int, int]] = defaultdict(dict)
    for tensor in tensors:
        source = tensor.sources[0]
        if source.tensor.name not in inputs.drafts[source.model] and (
            place := tensor_names.place_of(tensor.output.name)
        ):
            models_by_layer[place.stack].setdefault(place.layer, tensor.sources[0].model)
    depths = tensor_names.stacks_of(inputs.tensors[0].keys() - inputs.drafts[0])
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
    for name in [name for name in files if name.endswith((".safetensors", ".bin"))]:
        for model in range(1, inputs.num_merged):
            theirs = side_files(inputs.models[model], tokenizer=False).get(name)
            if theirs is not None and content(theirs) != content(files[name]):
                cause = f"{name} differs between {inputs.listed([0, model])}, and graft cannot merge such a module."
                raise InputError(cause, "To use one model's module, copy that file into the other models' folders.")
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
    held = plan.bytes_held
    memory = held + max(choose_resources(tensor, config.memory - held, cores, out).bytes for tensor in tensors)
    is_remote = [bool(model.weights.remote_bytes) for model in inputs.models]
    page_cache, scratch = psutil.virtual_memory().available - memory, scratch_bytes()

    def bytes_to_read(tensor: TensorPlan) -> int:
        """A tensor's passes run back to back, so they share one read if its copies fit a cache."""
        remote = sum(s.tensor.nbytes for s in tensor.sources if is_remote[s.model]) if any(is_remote) else 0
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
