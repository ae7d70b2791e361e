"""Everything that can be known from headers, configs and tokenizers, before a weight is read."""

import difflib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from graft.core.errors import InputError, Problems
from graft.core.progress import warn
from graft.core.storage import Json
from graft.merge.config import KeyPath, MergeConfig, MergekitConfig, ModelEntry
from graft.merge.engine.tensor_plan import TensorPlan
from graft.merge.inputs import Inputs, open_inputs
from graft.merge.methods import find_method
from graft.merge.model_config import merged_config
from graft.merge.parameters import is_per_model, parameters_of
from graft.merge.planner import TensorPlanner
from graft.merge.slices import lay_out
from graft.merge.tokenizer.files import SideFiles
from graft.merge.vocabulary import Vocabulary
from graft.models.tokenizer.compare import TokenizerGroup, clashing_ids, group_tokenizers

CLASHES_SHOWN = 5


@dataclass(frozen=True)
class MergePlan:
    """The whole output, but for the values of its tensors."""

    donors: Inputs
    tokenizers: list[TokenizerGroup]
    plans: list[TensorPlan]
    config: Json  # {} when the inputs are bare files
    files: dict[str, bytes]

    @property
    def dtype(self) -> str:
        """The type that holds most of the output."""
        sizes: Counter[str] = Counter()
        for plan in self.plans:
            sizes[plan.output.dtype] += plan.output.size
        return sizes.most_common(1)[0][0]


def preflight(config: MergeConfig, pins: Mapping[str, str]) -> MergePlan:
    with Problems() as problems:
        with problems.checking():
            for path, cause, mend in unused_parameters(config):
                problems.add(f"`{'.'.join(map(str, path))}` {cause}", mend)
        donors = open_inputs(config, pins)
        _warn_of_twins(donors)
        with problems.checking():
            _check_architectures(config, donors)
        groups = group_tokenizers([m if c else None for m, c in zip(donors.models, donors.configs, strict=True)])
        with problems.checking():
            _check_tokenizers(config, donors, groups)
        vocabulary = Vocabulary(config.vocabulary, donors, groups) if config.vocabulary else None
        layout = lay_out(config, donors)
        plans = TensorPlanner(config, donors, vocabulary).plan(layout)
        model_config = merged_config(donors, layout, plans) if donors.configs[0] else {}
        files = SideFiles(config, donors, groups, vocabulary, model_config).files if model_config else {}
    return MergePlan(donors, groups, plans, model_config, files)


def unused_parameters(recipe: MergekitConfig) -> Iterator[tuple[KeyPath, str, str]]:
    """The keys that lead to each parameter that would be ignored, with a cause and a mend."""
    known = parameters_of(find_method(recipe.merge_method))
    for path, level in recipe.levels():
        for name in level.parameters:
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1)
                mend = f"Did you mean `{close[0]}`?" if close else f"It takes: {', '.join(known) or 'none'}."
                yield (*path, "parameters", name), f"is not a parameter of {recipe.merge_method}.", mend
            elif isinstance(level, ModelEntry) and not is_per_model(known[name]):
                yield (*path, "parameters", name), "is shared by all models.", "Move it to the top-level `parameters`."


def _warn_of_twins(donors: Inputs) -> None:
    """People put their own copy in place of a card's Hub id, and miss the one in `base_model`."""
    inputs = list(zip(donors.names, donors.models[: donors.num_merged], strict=False))
    on_hub = {model.snapshot.repository.partition("/")[2]: name for name, model in inputs if model.snapshot}
    for name, model in inputs:
        if not model.on_hub and "+" not in name and (twin := on_hub.get(model.folder.name)):
            warn(f"{name} and {twin} are merged as two models. If they are one, spell it the same way everywhere.")


def _check_architectures(config: MergeConfig, donors: Inputs) -> None:
    kinds: dict[str, list[int]] = defaultdict(list)
    for donor, settings in enumerate(donors.configs[: donors.num_merged]):
        if kind := settings.get("model_type"):
            kinds[str(kind)].append(donor)
    if len(kinds) > 1 and not config.allow_mixed_architectures:
        found = "; ".join(f"{kind} in {donors.listed(members)}" for kind, members in kinds.items())
        raise InputError(
            f"The architectures differ: {found}.", "If their tensors match all the same, use --allow-crimes."
        )


def _check_tokenizers(config: MergeConfig, donors: Inputs, groups: list[TokenizerGroup]) -> None:
    known = {member for group in groups for member in group.members}
    if known and not config.vocabulary and (unknown := [i for i in range(donors.num_merged) if i not in known]):
        warn(f"There is no tokenizer in {donors.listed(unknown)}, so its ids are taken to mean what the others' do.")
    if not config.chat_template:
        by_stops: dict[str, list[int]] = defaultdict(list)
        for group in groups:
            by_stops[" ".join(group.stops) or "none"] += group.members
        if len(by_stops) > 1:
            stops = "; ".join(f"{tokens} in {donors.listed(members, 1)}" for tokens, members in by_stops.items())
            warn(f"The donors stop at different tokens ({stops}). For a merge that chats, add `chat_template: auto`.")
        if len({str(group.chat_template) for group in groups if group.chat_template}) > 1:
            warn("The donors have different chat templates. `chat_template: auto` takes the most common.")
    if config.vocabulary or not (clashes := clashing_ids(groups)):
        return
    lines = [
        f"id {index}: " + "; ".join(f"{token!r} in {donors.listed(members)}" for token, members in meanings.items())
        for index, meanings in list(clashes.items())[:CLASHES_SHOWN]
    ]
    odd = {member for meanings in clashes.values() for m in sorted(meanings.values(), key=len)[:-1] for member in m}
    lines.append(f"The donors in a minority: {donors.listed(sorted(odd), most=100)}.")
    cause = "\n    ".join([f"Token ids mean different tokens in different donors ({len(clashes):,} in all):", *lines])
    if config.allow_token_clash:
        warn(f"{cause}\n  Their rows are merged all the same.")
        return
    mend = "Add these lines, which match rows by their tokens (or insist with --allow-token-clash):"
    raise InputError(cause, f"{mend}\n    tokenizer:\n      source: union\n    chat_template: auto")
