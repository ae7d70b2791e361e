"""The output's vocabulary under a `tokenizer` setting, and each input's id for each of its tokens."""

import math
from dataclasses import replace

import numpy as np

from graft.core.errors import InputError
from graft.core.progress import note
from graft.merge.config import EmbeddingSource, TokenizerConfig
from graft.merge.engine.tensor_plan import EmbeddingOverride, TensorPlan
from graft.merge.inputs import Inputs
from graft.models.tokenizer.compare import TokenizerGroup, Tokens
from graft.weights.header import Tensor


class Vocabulary:
    """The source's tokens, then those that a union adds, then those that `tokenizer.tokens` adds."""

    def __init__(self, settings: TokenizerConfig, inputs: Inputs, groups: list[TokenizerGroup]) -> None:
        self.settings, self.inputs = settings, inputs
        self.group_of = {member: group for group in groups for member in group.members}
        if lacking := [i for i in range(len(inputs.models)) if i not in self.group_of]:
            cause = f"Embeddings cannot be matched by token, since there is no tokenizer in {inputs.listed(lacking)}."
            raise InputError(cause, "Copy in the tokenizer files that it was trained with.")
        named = settings.source_model
        self.source = inputs.index[named] if named else 0  # the model whose tokenizer the output starts from
        self.tokens = list(self.group_of[self.source].tokens if named else self._trained_tokens(0))
        while self.tokens and self.tokens[-1] is None:
            self.tokens.pop()
        self.ids = {token: i for i, token in enumerate(self.tokens) if token is not None}
        self.new_tokens: dict[str, int | None] = {}  # tokens that the source lacks, and the model that gave each
        if settings.source == "union":
            for model in range(inputs.num_merged):
                self._append(self._trained_tokens(model), model)
        self._append(list(settings.tokens), None)

        # Unused embeddings pad a model for speed. Keep them while the vocabulary fits.
        fitting = [i for i in (0, self.source) if len(self._trained_tokens(i)) <= len(self.tokens)]
        self._unpadded = max([len(self.tokens), *map(self._num_embeddings_of, fitting)])
        multiple = settings.pad_to_multiple_of or 1
        self.num_embeddings = math.ceil(self._unpadded / multiple) * multiple
        self._id_maps: dict[tuple[int, int, int], np.ndarray | None] = {}
        moved = [i for i in range(inputs.num_merged) if self._id_map(i, self._num_embeddings_of(i)) is not None]
        self.moves_tokens = bool(moved)  # whether the output's ids, or their number, differ from an input's
        for model in dict.fromkeys([0, *moved] if moved else ()):
            inputs.vocabularies[model].require_resizable(inputs.names[model])

    def remap(self, plan: TensorPlan) -> TensorPlan:
        """Returns the plan for a tensor that is indexed by token, with every input read in the output's order."""
        overrides = {
            self.ids[text]: self._override(text, token.source, token.force, plan.output)
            for text, token in self.settings.tokens.items()
            if token.source
        }
        lengths = {source.tensor.shape[0] for source in plan.sources}
        if not self.moves_tokens and len(lengths) == 1:
            return replace(plan, overrides=overrides)

        first = self.inputs.vocabularies[0]
        own = self.inputs.tensors[0].get(plan.output.name)
        length = first.new_length(own.shape[0], self.num_embeddings, len(self.tokens)) if own else self.num_embeddings
        plan = replace(
            plan,
            output=replace(plan.output, shape=(length, *plan.output.shape[1:])),
            sources=tuple(replace(s, token_ids=self._id_map(s.model, s.tensor.shape[0], length)) for s in plan.sources),
            overrides=overrides,
            padding=max(0, length - self._unpadded),
        )
        missing = plan.missing_tokens().tolist()
        new = tuple(i for i in missing if i < len(self.tokens) and self.tokens[i] and i not in overrides)
        if new and plan.output.name == first.embedding:
            note(
                f"No input has an embedding for {len(new):,} tokens, such as {self.tokens[new[0]]}. They get the mean."
            )
        return replace(plan, new_tokens=new)

    def _num_embeddings_of(self, model: int) -> int:
        embedding = self.inputs.embedding(model)
        return embedding.shape[0] if embedding else len(self.group_of[model].tokens)

    def _trained_tokens(self, model: int) -> Tokens:
        """The model's tokens that have an embedding."""
        return self.group_of[model].tokens[: self._num_embeddings_of(model)]

    def _append(self, tokens: Tokens, model: int | None) -> None:
        for token in tokens:
            if token is not None and token not in self.ids:
                self.ids[token], self.new_tokens[token] = len(self.tokens), model
                self.tokens.append(token)

    def _id_map(self, model: int, num_embeddings: int, length: int | None = None) -> np.ndarray | None:
        """The model's id for each of the first `length` output ids, or -1; None if they are all the same."""
        theirs = self.group_of[model].tokens
        length = length or self.num_embeddings
        key = id(theirs), num_embeddings, length  # models with one tokenizer share a map
        if key not in self._id_maps:
            their_ids = {token: i for i, token in enumerate(theirs[:num_embeddings]) if token is not None}
            found = np.full(self.num_embeddings, -1, np.int32)
            for i, token in enumerate(self.tokens + [None] * (self._unpadded - len(self.tokens))):
                their_token = theirs[i] if i < len(theirs) else None
                if their_token == token and i < num_embeddings:  # the same token, or unused in both
                    found[i] = i
                elif token is not None:
                    found[i] = their_ids.get(token, -1)
            found = found[:length]
            self._id_maps[key] = None if np.array_equal(found, np.arange(num_embeddings)) else found
        return self._id_maps[key]

    def _override(self, text: str, source: EmbeddingSource, force: bool, output: Tensor) -> EmbeddingOverride:
        if source.kind == "zero" or not source.model:
            return EmbeddingOverride(None, force=force)
        model = self.inputs.index[source.model]
        wanted = (source.token or text) if source.token_id is None else source.token_id
        token_id = wanted if isinstance(wanted, int) else self.group_of[model].ids.get(wanted)
        tensor = self.inputs.tensors[model].get(output.name) or self.inputs.embedding(model)  # for a tied head
        if not tensor or tensor.shape[1:] != output.shape[1:]:
            cause = f"{source.model} has no embeddings that fit {output.name}."
            raise InputError(cause, "Name a model with the same hidden size.")
        if token_id is None or token_id >= tensor.shape[0]:
            cause = f"tokenizer.tokens: {source.model} has no embedding for the token {wanted!r}."
            raise InputError(cause, "Name a model that has it, or give {kind: model_token, model, token}.")
        return EmbeddingOverride(model, tensor.name, token_id, force)
