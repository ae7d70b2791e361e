"""Chooses the output's chat template, and with it the tokens that end an answer."""

from collections import Counter
from dataclasses import dataclass, field, replace

from graft.core.errors import InputError
from graft.core.progress import note, warn
from graft.merge.config import MergekitConfig
from graft.models.tokenizer.compare import TokenizerGroup
from graft.models.tokenizer.named_templates import TEMPLATES


@dataclass(frozen=True)
class ChatChoice:
    """The output's chat templates, with the tokens that go with them. What is empty stays as the tokenizer has it."""

    templates: dict[str, str] = field(default_factory=dict)
    stops: list[str] = field(default_factory=list)  # EOS first
    bos: str | None = None
    model: int | None = None  # the input whose generation settings go with the templates

    def missing_end(self, ids: dict[str, int]) -> str | None:
        """Returns the token that ends the templates' answers, if this vocabulary lacks it."""
        text = "".join(self.templates.values())
        ends = [token for token in self.stops if token in text] or self.stops[:1]
        return ends[0] if ends and ends[0] not in ids else None


def choose_chat(
    merge: MergekitConfig, groups: list[TokenizerGroup], num_merged: int, own: TokenizerGroup, ids: dict[str, int]
) -> ChatChoice:
    """Follows a merge's `chat_template`. `num_merged` inputs vote on `auto`.

    `own` is the tokenizer that the output starts from, and `ids` is the output's vocabulary.
    """
    setting = merge.chat_template
    if setting is None:
        return _by_default(groups, num_merged, own, ids)
    if setting == "none":
        return ChatChoice()
    if setting == "auto":
        return _most_common(groups, num_merged, groups[0].chat_template if merge.base_model else None)
    if setting in TEMPLATES:
        template, stop = TEMPLATES[setting]
        return ChatChoice({"default": template}, list(dict.fromkeys([stop, *own.stops])) if stop else [])
    if len(setting) < 20 or "{" not in setting:
        raise InputError(
            f"There is no chat template `{setting}`.", f"Use auto, none, {', '.join(TEMPLATES)} or Jinja text."
        )
    _check_syntax(setting)
    missed = _missed_stops(setting, own, groups)
    return ChatChoice({"default": setting}, [*missed, *own.stops] if missed else [])


def _by_default(groups: list[TokenizerGroup], num_merged: int, own: TokenizerGroup, ids: dict[str, int]) -> ChatChoice:
    """Keeps a chat model one: the tokenizer's own template stays if it works, and otherwise a chat input gives its."""
    others = [group for group in groups if group is not own and group.chat_template and min(group.members) < num_merged]
    if own.chat_template and not _missed_stops(own.chat_template, own, groups):
        if any(group.chat_template != own.chat_template for group in others):
            warn("The models have different chat templates. `chat_template: auto` takes the most common.")
        return ChatChoice()
    if own.chat_template:  # as some base models carry one that they were never trained on
        others = [group for group in others if not _missed_stops(group.chat_template, group, groups)]
    if not others:
        return ChatChoice()
    usable = [group for group in others if not _most_common([group], num_merged, None).missing_end(ids)]
    if not usable:
        note(
            "The output does not take the chat template of its chat input, since it lacks the token that ends answers."
            " To keep both, set `tokenizer: {source: union}`."
        )
        return ChatChoice()
    chosen = _most_common(usable, num_merged, None)
    note("The output takes the chat template and the stop tokens of its chat input.")
    return replace(chosen, stops=list(dict.fromkeys([*chosen.stops, *own.stops])))


def _most_common(groups: list[TokenizerGroup], num_merged: int, base_template: str | None) -> ChatChoice:
    def voters(group: TokenizerGroup) -> int:
        return sum(member < num_merged for member in group.members)

    def cannot_stop(group: TokenizerGroup) -> bool:
        return group.chat_template == base_template and bool(_missed_stops(group.chat_template, group, groups))

    candidates = [group for group in groups if group.chat_template and voters(group)]
    if not candidates:
        note("`chat_template: auto` has no effect, since no input has a chat template.")
        return ChatChoice()
    # Some base models carry a template whose turns they were never trained to end. Chat models take priority.
    candidates = [group for group in candidates if not cannot_stop(group)] or candidates
    votes: Counter[str] = Counter()
    for group in candidates:
        votes[group.chat_template] += voters(group)
    best = max(candidates, key=lambda group: (votes[group.chat_template], voters(group)))
    bos = best.roles.get("bos") if "bos_token" in best.chat_template else None
    stops = [*_missed_stops(best.chat_template, best, groups), *best.stops]
    return ChatChoice(best.chat_templates, stops, bos, best.members[0])


def _missed_stops(template: str, tokenizer: TokenizerGroup, groups: list[TokenizerGroup]) -> list[str]:
    """The known stop tokens that the template contains, if the tokenizer stops at none of them."""
    known = [*(stop for _, stop in TEMPLATES.values() if stop), *(stop for group in groups for stop in group.stops)]
    used = [stop for stop in dict.fromkeys(known) if stop in template]
    return [] if "eos_token" in template or set(used) & set(tokenizer.stops) else used


def _check_syntax(template: str) -> None:
    from graft.models.tokenizer.chat import find_syntax_error  # it imports transformers

    if error := find_syntax_error(template):
        raise InputError(f"`chat_template` is not Jinja: {error}.", "Correct the template.")
