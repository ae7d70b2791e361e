"""The output's vocabulary under a `tokenizer` setting, and where each input keeps each of its rows."""

import math
from dataclasses import replace

import numpy as np

from graft.core.errors import InputError
from graft.core.progress import warn
from graft.merge.config import EmbeddingSource, TokenizerConfig
from graft.merge.engine.tensor_plan import EmbeddingOverride, TensorPlan
from graft.merge.inputs import Inputs
from graft.models import tensor_names
from graft.models.tokenizer.compare import TokenizerGroup, Tokens
from graft.weights.header import Tensor


class Vocabulary:
    def __init__(self, settings: TokenizerConfig, donors: Inputs, groups: list[TokenizerGroup]) -> None:
        self.settings, self.inputs = settings, donors
        self.group_of = {member: group for group in groups for member in group.members}
        if lacking := [i for i in range(len(donors.models)) if i not in self.group_of]:
            cause = f"Rows cannot be matched by their tokens, since there is no tokenizer in {donors.listed(lacking)}."
            raise InputError(cause, "Copy in the tokenizer files that it was trained with.")
        named = settings.source not in ("base", "union")
        self.source = donors.index[settings.source] if named else 0
        self.tokens = list(self.group_of[self.source].tokens if named else self._trained_tokens(0))
        while self.tokens and self.tokens[-1] is None:
            self.tokens.pop()
        self.ids = {token: i for i, token in enumerate(self.tokens) if token is not None}
        self.new_tokens: dict[str, int | None] = {}  # tokens that the source lacks, and the donor of each
        for donor in range(donors.num_merged) if settings.source == "union" else ():
            self._append(self._trained_tokens(donor), donor)
        self._append(list(settings.tokens), None)

        # Spare rows pad a model for speed. Keep them while the vocabulary fits.
        fitting = [i for i in (0, self.source) if len(self._trained_tokens(i)) <= len(self.tokens)]
        self.unpadded = max([len(self.tokens), *(self._rows(i) for i in fitting)])
        multiple = settings.pad_to_multiple_of or 1
        self.rows = math.ceil(self.unpadded / multiple) * multiple
        self._maps: dict[tuple[int, int], np.ndarray | None] = {}

    def rearrange(self, plan: TensorPlan) -> TensorPlan:
        """The plan for an embedding or head, with every input's rows in the output's order."""
        given = {
            self.ids[text]: self._given(text, token.source, token.force, plan.output)
            for text, token in self.settings.tokens.items()
            if token.source
        }
        sources = tuple(replace(s, rows=self._map(s.donor, s.tensor.shape[0])) for s in plan.sources)
        if tensor_names.is_embedding(plan.output.name) and all(source.rows is not None for source in sources):
            unowned = np.flatnonzero(np.all([s.rows < 0 for s in sources if s.rows is not None], axis=0))
            if blank := [self.tokens[i] for i in unowned if i < len(self.tokens) and self.tokens[i] and i not in given]:
                warn(f"No input has a row for {len(blank):,} tokens, such as {blank[0]}, so their rows are zeros.")
        return replace(
            plan,
            output=replace(plan.output, shape=(self.rows, *plan.output.shape[1:])),
            sources=sources,
            given=given,
            padding=self.rows - self.unpadded,
        )

    def _rows(self, donor: int) -> int:
        embedding = self._tensor(donor, "")
        return embedding.shape[0] if embedding else len(self.group_of[donor].tokens)

    def _tensor(self, donor: int, name: str) -> Tensor | None:
        """The named tensor, or else the embedding, which stands in for a tied head."""
        tensors = self.inputs.models[donor].weights.tensors
        return tensors.get(name) or next((t for t in tensors.values() if tensor_names.is_embedding(t.name)), None)

    def _trained_tokens(self, donor: int) -> Tokens:
        return self.group_of[donor].tokens[: self._rows(donor)]

    def _append(self, tokens: Tokens, donor: int | None) -> None:
        for token in tokens:
            if token is not None and token not in self.ids:
                self.ids[token], self.new_tokens[token] = len(self.tokens), donor
                self.tokens.append(token)

    def _map(self, donor: int, rows: int) -> np.ndarray | None:
        theirs = self.group_of[donor].tokens
        if (key := (id(theirs), rows)) not in self._maps:
            ids = {token: i for i, token in enumerate(theirs[:rows]) if token is not None}
            found = np.full(self.rows, -1, np.int32)
            for row, token in enumerate(self.tokens + [None] * (self.unpadded - len(self.tokens))):
                own = theirs[row] if row < len(theirs) else None
                if own == token and row < rows:  # the same token, or a spare row in both
                    found[row] = row
                elif token is not None:
                    found[row] = ids.get(token, -1)
            self._maps[key] = None if np.array_equal(found, np.arange(rows)) else found
        return self._maps[key]

    def _given(self, text: str, source: EmbeddingSource, force: bool, output: Tensor) -> EmbeddingOverride:
        if source.kind == "zero" or not source.model:
            return EmbeddingOverride(None, force=force)
        donor = self.inputs.index[source.model]
        wanted = source.token or text if source.token_id is None else source.token_id
        row = wanted if isinstance(wanted, int) else self.group_of[donor].ids.get(wanted)
        tensor = self._tensor(donor, output.name)
        if not tensor or tensor.shape[1:] != output.shape[1:]:
            raise InputError(f"{source.model} has no rows that fit {output.name}.", "Name a model of the same width.")
        if row is None or row >= tensor.shape[0]:
            cause = f"tokenizer.tokens: {source.model} has no row for the token {wanted!r}."
            raise InputError(cause, "Name a model that has it, or give {kind: model_token, model, token}.")
        return EmbeddingOverride(donor, tensor.name, row, force)
