"""Opens the models that a merge reads, and checks that their architectures and tokenizers fit together."""

from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

from graft.core.errors import InputError, Problems
from graft.core.progress import warn
from graft.merge.config import MergeConfig, MergekitConfig
from graft.models import tensor_names
from graft.models.config import ModelConfig
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.tokenizer.compare import TokenizerGroup, clashing_ids
from graft.weights.header import Tensor

OPENED_AT_ONCE = 8  # reading remote headers is mostly waiting
CLASHES_SHOWN = 5


@dataclass(frozen=True)
class Inputs:
    """Each distinct model once. Those that are merged come first, and then those that only lend tokens.

    The output starts from the first model's config, and names its tensors as that model does.
    """

    models: list[Model]
    names: list[str]  # as the user wrote them
    configs: list[ModelConfig]  # empty for a bare file of tensors
    num_merged: int
    index: dict[str, int]  # of the model that each reference means

    @cached_property
    def tensors(self) -> list[Mapping[str, Tensor]]:
        """Each model's tensors, by the names that they have in the first model's layout."""
        tensors: list[Mapping[str, Tensor]] = [model.weights.tensors for model in self.models]
        for i, config in enumerate(self.configs):
            is_same_wrapper = config.is_wrapper and config.model_type == self.configs[0].model_type
            if is_same_wrapper and tensors[i].keys() != tensors[0].keys():
                tensors[i] = _in_layout_of(self.models[0], self.models[i])
        return tensors

    def embedding(self, model: int) -> Tensor | None:
        return next((tensor for name, tensor in self.tensors[model].items() if tensor_names.is_embedding(name)), None)

    def listed(self, indices: list[int], most: int = 3) -> str:
        """Names these models for a message, as in "a, b, c and 2 more"."""
        shown = ", ".join(self.names[i] for i in indices[:most])
        return f"{shown} and {len(indices) - most} more" if len(indices) > most else shown


def open_inputs(config: MergekitConfig, pins: Mapping[str, str]) -> Inputs:
    """Reads each model's config and headers. `pins` maps a reference to the model to open in its place."""

    def open_with_headers(reference: str) -> Model:
        model = open_model(pins.get(reference, reference))
        _ = model.weights
        return model

    models: list[Model] = []
    names, configs, index, seen = [], [], {}, {}
    with ThreadPoolExecutor(OPENED_AT_ONCE) as pool, Problems() as problems:
        futures = {reference: pool.submit(open_with_headers, reference) for reference in config.references()}
        for reference, future in futures.items():
            with problems.checking():
                model = future.result()
                identity = reference if reference.startswith("@") else model.pinned  # a stand-in is not its original
                if identity not in seen:
                    configs.append(model.config if model.owns_folder else ModelConfig({}))
                    seen[identity] = len(models)
                    models.append(model)
                    names.append(reference)
                index[reference] = seen[identity]
    inputs = Inputs(models, names, configs, len({index[reference] for reference in config.inputs()}), index)
    _warn_of_local_copies(inputs)
    return inputs


def _in_layout_of(first: Model, model: Model) -> Mapping[str, Tensor]:
    """Renames a wrapper's tensors. Versions of transformers save one multimodal model under different prefixes."""
    from graft.models.decoder import find_layout

    ours, theirs = find_layout(first), find_layout(model)

    def without_prefixes(name: str) -> str:
        return name.removeprefix("model.").replace(".vision_model.", ".")

    in_first = {without_prefixes(name): name for name in first.weights.tensors}

    def renamed(name: str) -> str:
        if name.startswith(theirs.decoder_prefix):
            return ours.decoder_prefix + name.removeprefix(theirs.decoder_prefix)
        if tensor_names.is_head(name):
            return ours.head_prefix + name.removeprefix(theirs.head_prefix)
        return in_first.get(without_prefixes(name), name)

    return {renamed(name): tensor for name, tensor in model.weights.tensors.items()}


def _warn_of_local_copies(inputs: Inputs) -> None:
    """Warns of a folder named like a Hub input. People replace a model card's Hub id, and miss it in `base_model`."""
    merged = list(zip(inputs.names, inputs.models[: inputs.num_merged], strict=False))
    on_hub = {model.snapshot.repository.partition("/")[2]: name for name, model in merged if model.snapshot}
    for name, model in merged:
        if not model.on_hub and "+" not in name and model.folder.name in on_hub:
            both = f"{name} and {on_hub[model.folder.name]}"
            warn(f"{both} are merged as two models. If they are one, spell it the same way everywhere.")


def check_architectures(config: MergeConfig, inputs: Inputs) -> None:
    """Refuses models of different types, unless the config allows them."""
    by_type: dict[str, list[int]] = defaultdict(list)
    for model, model_config in enumerate(inputs.configs[: inputs.num_merged]):
        if model_config.model_type:
            by_type[model_config.model_type].append(model)
    if len(by_type) > 1 and not config.allow_mixed_architectures:
        found = "; ".join(f"{model_type} in {inputs.listed(models)}" for model_type, models in by_type.items())
        fix = "If their tensors match all the same, use --allow-crimes."
        raise InputError(f"The architectures differ: {found}.", fix)


def check_tokenizers(config: MergeConfig, inputs: Inputs, groups: list[TokenizerGroup]) -> None:
    """Refuses ids that mean different tokens, and warns of other differences that the config does not settle."""
    if not config.chat_template:
        _warn_of_chat_differences(inputs, groups)
    if config.vocabulary:
        return
    known = {member for group in groups for member in group.members}
    if known and (unknown := [i for i in range(inputs.num_merged) if i not in known]):
        warn(f"There is no tokenizer in {inputs.listed(unknown)}, so its ids are taken to mean what the others' do.")
    if not (clashes := clashing_ids(groups)):
        return
    lines = [f"Token ids mean different tokens in different models ({len(clashes):,} in all):"]
    for token_id, meanings in list(clashes.items())[:CLASHES_SHOWN]:
        found = "; ".join(f"{token!r} in {inputs.listed(models)}" for token, models in meanings.items())
        lines.append(f"id {token_id}: {found}")
    minority: set[int] = set()
    for meanings in clashes.values():
        minority.update(*sorted(meanings.values(), key=len)[:-1])
    lines.append(f"The models in a minority: {inputs.listed(sorted(minority), most=100)}.")
    cause = "\n    ".join(lines)
    if not config.allow_token_clash:
        fix = "Add these lines, which match embeddings by token (or insist with --allow-token-clash):"
        raise InputError(cause, f"{fix}\n    tokenizer:\n      source: union\n    chat_template: auto")
    warn(f"{cause}\n  Their embeddings are merged all the same.")


def _warn_of_chat_differences(inputs: Inputs, groups: list[TokenizerGroup]) -> None:
    by_stops: dict[str, list[int]] = defaultdict(list)
    for group in groups:
        by_stops[" ".join(group.stops) or "none"] += group.members
    if len(by_stops) > 1:
        stops = "; ".join(f"{tokens} in {inputs.listed(models, 1)}" for tokens, models in by_stops.items())
        warn(f"The models stop at different tokens ({stops}). For a merge that chats, add `chat_template: auto`.")
    if len({group.chat_template for group in groups if group.chat_template}) > 1:
        warn("The models have different chat templates. `chat_template: auto` takes the most common.")
