"""Chooses the output's chat template, and with it the tokens that end an answer."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from graft.core.errors import InputError
from graft.core.progress import warn
from graft.merge.config import MergekitConfig
from graft.models.tokenizer.compare import TokenizerGroup


def _turns(turn: str, answer: str, opening: str = "") -> str:
    loop = "{% for message in messages %}" + turn + "{% endfor %}"
    return opening + loop + "{% if add_generation_prompt %}{{ '" + answer + "' }}{% endif %}"


def _by_role(system: str, user: str, assistant: str) -> str:
    return (
        "{% if message['role'] == 'system' %}{{ " + system + " }}"
        "{% elif message['role'] == 'user' %}{{ " + user + " }}"
        "{% else %}{{ " + assistant + " }}{% endif %}"
    ).replace("TEXT", "message['content']")


# Each template, and the token that ends its turns if that is not the model's own EOS.
TEMPLATES: dict[str, tuple[str, str | None]] = {
    "chatml": (
        _turns(
            r"{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}",
            r"<|im_start|>assistant\n",
        ),
        "<|im_end|>",
    ),
    "llama3": (
        _turns(
            r"{{ '<|start_header_id|>' + message['role'] + '<|end_header_id|>\n\n' }}"
            r"{{ message['content'] | trim }}<|eot_id|>",
            r"<|start_header_id|>assistant<|end_header_id|>\n\n",
            opening="{{ bos_token }}",
        ),
        "<|eot_id|>",
    ),
    "exaone": (
        _turns(
            _by_role(
                r"'[|system|]' + TEXT + '[|endofturn|]\n'",
                r"'[|user|]' + TEXT + '\n'",
                r"'[|assistant|]' + TEXT + '[|endofturn|]\n'",
            ),
            "[|assistant|]",
            opening=r"{% if messages[0]['role'] != 'system' %}{{ '[|system|][|endofturn|]\n' }}{% endif %}",
        ),
        "[|endofturn|]",
    ),
    "alpaca": (
        _turns(
            _by_role(
                r"TEXT + '\n\n'",
                r"'### Instruction:\n' + TEXT + '\n\n'",
                r"'### Response:\n' + TEXT + eos_token + '\n\n'",
            ),
            r"### Response:\n",
            opening="{{ bos_token }}",
        ),
        None,
    ),
    "mistral": (
        _turns(
            _by_role(
                r"'[INST] ' + TEXT + '\n\n'",
                "('' if loop.index0 and messages[loop.index0 - 1]['role'] == 'system' else '[INST] ')"
                " + TEXT + ' [/INST]'",
                "' ' + TEXT + eos_token",
            ),
            "",
            opening="{{ bos_token }}",
        ),
        None,
    ),
}


@dataclass(frozen=True)
class Chat:
    template: Any = None  # None keeps the tokenizer's own
    stops: list[str] = field(default_factory=list)  # EOS first; none keeps the tokenizer's own
    bos: str | None = None
    donor: int | None = None  # whose generation settings go with the template


def choose_chat(recipe: MergekitConfig, groups: list[TokenizerGroup], inputs: int, own: TokenizerGroup) -> Chat:
    """`own` is the output's tokenizer, and the first `inputs` donors vote on `auto`."""
    if (setting := recipe.chat_template) is None:
        return Chat()
    if setting == "auto":
        return _most_common(groups, inputs, groups[0].chat_template if recipe.base_model else None)
    if setting in TEMPLATES:
        template, stop = TEMPLATES[setting]
        return Chat(template, list(dict.fromkeys([stop, *own.stops])) if stop else [])
    if len(setting) < 20 or "{" not in setting:
        raise InputError(f"There is no chat template `{setting}`.", f"Use auto, {', '.join(TEMPLATES)} or Jinja text.")
    _check_syntax(setting)
    return Chat(setting, _with_ends(setting, own, groups) if _missed_ends(setting, own, groups) else [])


def _most_common(groups: list[TokenizerGroup], inputs: int, base_template: Any) -> Chat:
    def voters(group: TokenizerGroup) -> int:
        return sum(member < inputs for member in group.members)

    speakers = [group for group in groups if group.chat_template and voters(group)]
    if not speakers:
        warn("`chat_template: auto` has no effect, since no input has a chat template.")
        return Chat()
    # Some base models carry a template that they were never taught to end. The chat models outrank them.
    untaught = [g for g in speakers if g.chat_template == base_template and _missed_ends(base_template, g, groups)]
    speakers = [group for group in speakers if group not in untaught] or speakers
    votes: Counter[str] = Counter()
    for group in speakers:
        votes[str(group.chat_template)] += voters(group)
    best = max(speakers, key=lambda group: (votes[str(group.chat_template)], voters(group)))
    bos = best.roles.get("bos") if "bos_token" in str(best.chat_template) else None
    return Chat(best.chat_template, _with_ends(best.chat_template, best, groups), bos, best.members[0])


def _missed_ends(template: Any, speaker: TokenizerGroup, groups: list[TokenizerGroup]) -> list[str]:
    """The known stop tokens that the template spells out, if the speaker stops at none of them."""
    known = [*(stop for _, stop in TEMPLATES.values() if stop), *(stop for group in groups for stop in group.stops)]
    ends = [stop for stop in dict.fromkeys(known) if stop in str(template)]
    return [] if "eos_token" in str(template) or set(ends) & set(speaker.stops) else ends


def _with_ends(template: Any, speaker: TokenizerGroup, groups: list[TokenizerGroup]) -> list[str]:
    return [*_missed_ends(template, speaker, groups), *speaker.stops]


def _check_syntax(template: str) -> None:
    from jinja2 import Environment, TemplateSyntaxError

    try:  # `generation` is transformers' own tag
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(
            re.sub(r"{%-?\s*(end)?generation\s*-?%}", "", template)
        )
    except TemplateSyntaxError as error:
        raise InputError(f"`chat_template` is not Jinja: {error.message} (line {error.lineno}).", "Mend it.") from None
