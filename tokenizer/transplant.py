"""Gives a model another model's tokenizer, id for id."""

import numpy as np

from graft.core.progress import warn
from graft.models.config import ModelConfig
from graft.models.folder import Model
from graft.models.tokenizer.editor import TokenizerEditor
from graft.models.tokenizer.files import GENERATION_CONFIG, ROLES, TOKENIZER_CONFIG, TokenizerFiles
from graft.models.tokenizer.token_ids import config_ids, renumber_config, with_token_ids
from graft.models.tokenizer.token_strings import shared_ids, token_bytes
from graft.tokenizer.edit import edit_tokenizer
from graft.tokenizer.learn.base import BpeTokenizer, NewToken
from graft.tokenizer.mapping import NEW


class Transplant:
    """Matches the donor's tokens with the model's.

    A token that both have keeps its embedding, and so do BOS and EOS, whatever the donor calls them. A multimodal model
    cannot work without its image tokens, so those that the donor lacks follow the donor's own, as `extra_tokens`.
    """

    def __init__(self, model: Model, base: BpeTokenizer, donor: Model, theirs: BpeTokenizer) -> None:
        self.base, self.theirs = base, theirs
        self.files, self.donor_files = TokenizerFiles(model), TokenizerFiles(donor)
        old, new = base.tokenizer, theirs.tokenizer
        kept = {new.bos: old.start, new.eos: old.eos} | shared_ids(new.backend, old.backend)
        self.extra_tokens: list[NewToken] = []
        for text in self._multimodal_tokens():
            if text in theirs.vocabulary:
                kept[theirs.vocabulary[text]] = base.vocabulary[text]
            else:
                kept[new.size + len(self.extra_tokens)] = base.vocabulary[text]
                self.extra_tokens.append(NewToken(text, special=True))
        # For each new id, the old id whose embedding it keeps.
        self.source = np.array([kept.get(index, NEW) for index in range(new.size + len(self.extra_tokens))])

    def sub_tokens(self) -> list[list[int]]:
        """For each token that the model lacks, the ids that its old tokenizer gives that text."""
        texts = token_bytes(self.theirs.tokenizer.backend)
        texts |= {entry["id"]: text.encode() for text, entry in self.theirs.added.items()}
        return [self.base.sub_tokens(texts.get(index, b"")) for index in np.flatnonzero(self.source == NEW).tolist()]

    def edit(self) -> tuple[dict[str, bytes], ModelConfig]:
        """Returns the donor's tokenizer files and chat templates, and the model's own configs in the donor's ids."""
        model, new = self.files.model, self.theirs.tokenizer
        if self.files.chat_templates not in ({}, self.donor_files.chat_templates):
            warn(f"The chat template of {model.name} goes with its tokenizer. The result has the donor's, or none.")
        new_ids = {old: index for index, old in enumerate(self.source.tolist())}
        roles = self.donor_files.role_tokens(new.backend.id_to_token)
        role_ids = {f"{role}_token_id": self.theirs.vocabulary.get(roles.get(role, "")) for role in ROLES}
        editor = edit_tokenizer(self.donor_files.model, self.theirs, self.extra_tokens)
        editor.take_generation_config(self.files, new_ids.get)
        if GENERATION_CONFIG in editor.files:
            editor.update(GENERATION_CONFIG, role_ids | {"eos_token_id": [new.eos, *sorted(new.stop_ids - {new.eos})]})
        if model.config.is_wrapper:
            self._keep_processor_settings(editor)
        return editor.files, with_token_ids(renumber_config(model.config, new_ids.get), role_ids)

    def _multimodal_tokens(self) -> list[str]:
        """The added tokens that a wrapper's config or its processor refers to, other than those that end a text."""
        config = self.files.model.config
        if not config.is_wrapper:
            return []
        role_ids = dict.fromkeys(f"{role}_token_id" for role in ROLES)
        named = {*self.files.model_specific_tokens.values(), *self.files.processor_tokens}
        ids = config_ids(with_token_ids(config, role_ids))
        return [text for text, entry in self.base.added.items() if text in named or entry["id"] in ids]

    def _keep_processor_settings(self, editor: TokenizerEditor) -> None:
        """Carries over the keys through which a processor finds its tokens, such as `image_token`."""
        if tokens := self.files.model_specific_tokens:
            editor.set_model_specific_tokens(tokens)
        if processor_class := self.files.tokenizer_config.get("processor_class"):
            editor.update(TOKENIZER_CONFIG, {"processor_class": processor_class})
