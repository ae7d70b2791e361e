"""Compares models' tokenizers: what their ids mean, where they stop, and which chat templates they have."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest

from graft.core.fingerprint import fingerprint_file
from graft.models.folder import Model
from graft.models.tokenizer.files import TokenizerFiles, Tokens


@dataclass
class TokenizerGroup:
    """Models whose tokenizers behave alike."""

    tokens: Tokens = field(repr=False)
    roles: dict[str, str]  # the bos, eos and pad tokens
    stops: list[str]  # the tokens at which generation stops, eos first
    chat_templates: dict[str, str]
    members: list[int] = field(default_factory=list, compare=False)  # positions in the list that was grouped

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens) if token is not None}

    @property
    def chat_template(self) -> str:
        """All its chat templates as one text, to compare or search. Empty if it has none."""
        return "\n".join(text for _, text in sorted(self.chat_templates.items()))

    def token(self, index: object) -> str | None:
        """The token with this id, or None if there is none."""
        return self.tokens[index] if isinstance(index, int) and 0 <= index < len(self.tokens) else None


def group_tokenizers(models: Sequence[Model | None]) -> list[TokenizerGroup]:
    """Groups models by their tokenizers, and leaves out those with none. Equal files are parsed once."""
    groups: list[TokenizerGroup] = []
    parsed: dict[tuple[int, str], Tokens] = {}
    for index, model in enumerate(models):
        files = TokenizerFiles(model) if model else None
        if not files or not files.vocabulary_file:
            continue
        file = fingerprint_file(files.model.file(files.vocabulary_file))  # a bucket's checksum spares the download
        digest = file.size, file.checksum
        if digest not in parsed:
            parsed[digest] = files.parse_vocabulary()
        group = _describe(files, parsed[digest])
        if group not in groups:
            groups.append(group)
        groups[groups.index(group)].members.append(index)
    return groups


def clashing_ids(groups: Sequence[TokenizerGroup]) -> dict[int, dict[str, list[int]]]:
    """The ids that mean more than one token, and for each meaning the models that have it."""
    distinct = {id(group.tokens): group.tokens for group in groups}.values()
    if len(distinct) < 2:
        return {}
    clashes: dict[int, dict[str, list[int]]] = {}
    for index, meanings in enumerate(zip_longest(*distinct)):
        if len(set(meanings) - {None}) > 1:
            clashes[index] = {}
            for group in groups:
                if (token := group.token(index)) is not None:
                    clashes[index].setdefault(token, []).extend(group.members)
    return clashes


def _describe(files: TokenizerFiles, vocabulary: Tokens) -> TokenizerGroup:
    group = TokenizerGroup(files.with_added_tokens(vocabulary), {}, [], files.chat_templates)
    group.roles = files.role_tokens(group.token)
    stops = [group.roles.get("eos"), *map(group.token, files.stop_ids)]
    group.stops = list(dict.fromkeys(filter(None, stops)))
    return group
