"""Gives a model another model's tokenizer, id for id."""

import numpy as np

from graft.core.errors import InputError
from graft.core.storage import Json
from graft.models.config import ModelConfig
from graft.models.folder import Model
from graft.models.tokenizer.editor import TokenizerEditor
from graft.models.tokenizer.files import GENERATION_CONFIG, ROLES, TokenizerFiles, valid_ids
from graft.models.tokenizer.token_ids import config_ids, renumber_config, with_token_ids
from graft.models.tokenizer.token_strings import shared_ids, token_bytes
from graft.tokenizer.edit import edit_tokenizer
from graft.tokenizer.learn.base import BpeTokenizer, NewToken
from graft.tokenizer.mapping import NEW
from graft.tokenizer.prune import SPEAKERS

_CHAT_SETTINGS = ("response_template", "response_schema", "chat_control_tokens")  # they go with a chat template


class Transplant:
    """Matches the donor's tokens with the model's.

    A token that both have keeps its embedding, and so do BOS and EOS, whatever the donor calls them. A model cannot do
    without its image tokens, nor a chat model without its chat tokens, so those that the donor lacks follow the donor's
    own, as `extra_tokens`.
    """

    def __init__(self, model: Model, base: BpeTokenizer, donor: Model, theirs: BpeTokenizer) -> None:
        self.base, self.theirs = base, theirs
        self.files, self.donor_files = TokenizerFiles(model), TokenizerFiles(donor)
        self.template = "\n".join(self.files.chat_templates.values())
        old, new = base.tokenizer, theirs.tokenizer
        needed = self._multimodal_tokens() + self._template_tokens()
        # In a chat model, a second token with the embedding of a stop token would share its logit.
        kept: dict[int, int] = {}
        if new.bos is not None and not (self.template and old.start in old.stop_ids):
            kept[new.bos] = old.start
        if not (self.template and old.backend.id_to_token(old.eos) in needed):
            kept[new.eos] = old.eos
        kept |= shared_ids(new.backend, old.backend)
        if self.template:
            needed += [text for text in self._named_chat_tokens() if base.vocabulary[text] not in kept.values()]
        self.extra_tokens: list[NewToken] = []
        for text in dict.fromkeys(needed):
            if text in theirs.vocabulary:
                kept[theirs.vocabulary[text]] = base.vocabulary[text]
            elif text in base.added:
                kept[new.size + len(self.extra_tokens)] = base.vocabulary[text]
                self.extra_tokens.append(NewToken(text, special=True))
            else:
                cause = f"{model.name} needs the ordinary token {text!r} in order to chat, and {donor.name} lacks it."
                raise InputError(cause, "Choose a donor that has it, or add the donor's language with `add`.")
        # For each new id, the old id whose embedding it keeps.
        self.source = np.array([kept.get(index, NEW) for index in range(new.size + len(self.extra_tokens))])
        self.texts = {index: text for text, index in theirs.vocabulary.items()}
        self.texts |= {index: token.string for index, token in enumerate(self.extra_tokens, start=new.size)}

    def sub_tokens(self) -> list[list[int]]:
        """For each token that the model lacks, the ids that its old tokenizer gives that text."""
        texts = token_bytes(self.theirs.tokenizer.backend)
        texts |= {entry["id"]: text.encode() for text, entry in self.theirs.added.items()}
        return [self.base.sub_tokens(texts.get(index, b"")) for index in np.flatnonzero(self.source == NEW).tolist()]

    def edit(self) -> tuple[dict[str, bytes], ModelConfig]:
        """Returns the donor's tokenizer files, and the model's own configs in the donor's ids.

        A chat model keeps its templates and stop tokens. Any other model takes the donor's.
        """
        model, new = self.files.model, self.theirs.tokenizer
        new_ids = {old: index for index, old in enumerate(self.source.tolist())}
        new_ids |= {int(self.source[new.eos]): new.eos}  # of two tokens with one embedding, EOS counts
        entries = {token.string: self.base.added[token.string] | {"normalized": False} for token in self.extra_tokens}
        editor = edit_tokenizer(self.donor_files.model, self.theirs, self.extra_tokens, entries=entries)
        editor.take_generation_config(self.files, new_ids.get)
        roles = self.donor_files.role_tokens(new.backend.id_to_token)
        ids: Json = {f"{role}_token_id": self.theirs.vocabulary.get(roles.get(role, "")) for role in ROLES}
        stops = set(new.stop_ids)
        if self.template:
            ids |= self._keep_chat(editor, new_ids)
            stops = set(np.flatnonzero(np.isin(self.source, list(self.base.tokenizer.stop_ids))).tolist())
        eos = ids["eos_token_id"]
        if ids["pad_token_id"] is None and (own := valid_ids(self.files.stated_config.get("pad_token_id"))):
            ids["pad_token_id"] = new_ids.get(own[0], eos)  # some models look up its embedding
        if GENERATION_CONFIG in editor.files or stops != {eos}:
            editor.update(GENERATION_CONFIG, ids | {"eos_token_id": [eos, *sorted(stops - {eos})]})
        if model.config.is_wrapper:
            self._keep_processor_settings(editor)
        return editor.files, with_token_ids(renumber_config(model.config, new_ids.get), ids)

    def _multimodal_tokens(self) -> list[str]:
        """The added tokens that the config or a processor refers to, other than those that begin or end a text."""
        config = self.files.model.config
        role_ids = dict.fromkeys(f"{role}_token_id" for role in ROLES)
        named = {*self.files.model_specific_tokens.values(), *self.files.processor_tokens} if config.is_wrapper else ()
        ids = config_ids(with_token_ids(config, role_ids))
        return [text for text, entry in self.base.added.items() if text in named or entry["id"] in ids]

    def _template_tokens(self) -> list[str]:
        """The added tokens that the chat templates spell out, or put together from a role, as in <|user|>."""
        if not self.template:
            return []
        markers = (text for text in self.base.added if text.strip())  # Gemma's line ends are added tokens too
        return [text for text in markers if text in self.template or text.strip("<|>[]") in SPEAKERS]

    def _template_variables(self) -> dict[str, str]:
        """The special tokens that the templates use by their keys, such as `bos_token`, and EOS."""
        named = self.base.role_tokens | self.files.special_tokens
        used = {key: text for key, text in named.items() if key in self.template or key == "eos_token"}
        return {key: text for key, text in used.items() if text is not None and text in self.base.vocabulary}

    def _named_chat_tokens(self) -> list[str]:
        """The tokens that a chat model needs under any name: its stop tokens, and its templates' variables."""
        stops = map(self.base.tokenizer.backend.id_to_token, sorted(self.base.tokenizer.stop_ids))
        return [*filter(None, stops), *self._template_variables().values()]

    def _keep_chat(self, editor: TokenizerEditor, new_ids: dict[int, int]) -> Json:
        """Writes the model's own templates, and names the tokens that they use. Returns the ids for the configs."""
        editor.set_chat_templates(self.files.chat_templates)
        editor.take_settings(self.files, _CHAT_SETTINGS)
        donor_tokens, ids = self.theirs.role_tokens | self.donor_files.special_tokens, {}
        for key, text in self._template_variables().items():
            old_id, their_id = self.base.vocabulary[text], self.theirs.vocabulary.get(donor_tokens.get(key) or "")
            index = their_id if their_id is not None and self.source[their_id] == old_id else new_ids[old_id]
            editor.set_special_tokens({key: self.texts[index]})
            if key.removesuffix("_token") in ROLES:
                ids[f"{key}_id"] = index
        return ids

    def _keep_processor_settings(self, editor: TokenizerEditor) -> None:
        """Carries over the keys through which a processor finds its tokens, such as `image_token`."""
        if tokens := self.files.model_specific_tokens:
            editor.set_model_specific_tokens(tokens)
        editor.take_settings(self.files, ["processor_class"])
