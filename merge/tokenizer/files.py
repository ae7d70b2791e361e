"""The tokenizer and generation files of the output, with every token id right in every file."""

import json
from collections.abc import Iterator
from typing import Any

from graft.core.errors import InputError, Problems
from graft.core.progress import warn
from graft.core.storage import Json, is_file
from graft.merge.config import MergeConfig
from graft.merge.inputs import Inputs
from graft.merge.tokenizer.chat import Chat, choose_chat
from graft.merge.tokenizer.tokenizer_json import rebuilt_tokenizer
from graft.merge.vocabulary import Vocabulary
from graft.models.folder import SIDE_FILES, TOKENIZER_FILES
from graft.models.tokenizer.compare import TokenizerGroup, stored_bytes
from graft.models.tokenizer.roles import as_ids, holds_ids

GENERATION = "generation_config.json"
SETTINGS = "tokenizer_config.json"
_OLDER_FORMS = ("tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")  # of tokenizer.json's content


class SideFiles:
    """Starts from the files of the tokenizer's source, and mends the model's `config` to match."""

    def __init__(
        self, merge: MergeConfig, donors: Inputs, groups: list[TokenizerGroup], built: Vocabulary | None, config: Json
    ) -> None:
        self.donors, self.config = donors, config
        self.group_of = {member: group for group in groups for member in group.members}
        self.source = built.source if built else min(self.group_of, default=0)
        self.files: dict[str, bytes] = {}
        with_tokenizer = merge.copy_tokenizer or built or merge.chat_template
        for name in SIDE_FILES:
            if name not in TOKENIZER_FILES or with_tokenizer:
                self._copy(name, [self.source] if name in TOKENIZER_FILES else [self.source, 0])
        if not (own := self.group_of.get(self.source)):
            if merge.chat_template:
                raise InputError(f"`chat_template` needs a tokenizer in {donors.names[0]}.", "Copy its files in.")
            self._copy(GENERATION, list(range(donors.num_merged)))
            return

        self.ids = built.ids if built else own.ids
        if built and built.tokens != own.tokens:
            self._rebuild_tokenizer(built)
        chat = choose_chat(merge, groups, donors.num_merged, own)
        generation_donor = self._carry_ids(chat)
        if chat.template:
            self._set_template(chat.template)
        if chat.stops or self.source or generation_donor:
            self._set_roles(chat, own)
        with Problems() as problems:
            for cause, mend in self._ids_beyond_rows():
                if merge.allow_token_clash:
                    warn(cause)
                else:
                    problems.add(cause, f"{mend} --allow-token-clash keeps things as they are.")

    def _copy(self, name: str, givers: list[int]) -> int | None:
        """Takes the file from the first donor that has it, and returns that donor."""
        for giver in givers:
            if is_file(self.donors.models[giver].file(name)):
                self.files[name] = stored_bytes(self.donors.models[giver], name)
                return giver
        return None

    def _update(self, name: str, changes: Json) -> None:
        """A file that needs no change keeps its bytes."""
        old = self._json(name)
        if old | changes != old:
            self.files[name] = (json.dumps(old | changes, indent=2, ensure_ascii=False) + "\n").encode()

    def _json(self, name: str) -> Json:
        return json.loads(self.files.get(name, b"{}"))

    def _rebuild_tokenizer(self, built: Vocabulary) -> None:
        tokenizer = rebuilt_tokenizer(built)
        self.files = {name: data for name, data in self.files.items() if name not in _OLDER_FORMS}
        self.files["tokenizer.json"] = json.dumps(tokenizer, ensure_ascii=False).encode()
        added = {str(t["id"]): {key: t[key] for key in t if key != "id"} for t in tokenizer["added_tokens"]}
        # A model's own tokenizer class would rebuild parts of tokenizer.json, and add back tokens that were cut.
        self._update(SETTINGS, {"added_tokens_decoder": added, "tokenizer_class": "PreTrainedTokenizerFast"})
        if "model_input_names" not in self._json(SETTINGS):  # else transformers 4 adds token_type_ids
            self._update(SETTINGS, {"model_input_names": ["input_ids", "attention_mask"]})
        for name in {SETTINGS, "special_tokens_map.json"} & self.files.keys():
            self._update(name, {k: self._known(v) for k, v in self._json(name).items() if _names_tokens(k, v)})
        roles = self.group_of[self.source].roles.items()
        self._update(
            SETTINGS, {f"{r}_token": t for r, t in roles if t in self.ids and f"{r}_token" not in self._json(SETTINGS)}
        )

    def _known(self, token: Any) -> Any:
        if isinstance(token, list):
            return list(filter(self._known, token))
        if isinstance(token, dict) and "content" not in token:
            return {role: each for role, each in token.items() if self._known(each)}
        return token if (token.get("content") if isinstance(token, dict) else token) in self.ids else None

    def _carry_ids(self, chat: Chat) -> int | None:
        """Ids in the configs follow their tokens. Returns the donor of generation_config.json."""
        givers = [self.source, *range(self.donors.num_merged)]
        giver = self._copy(GENERATION, givers if chat.donor is None else [chat.donor, *givers])
        if giver is not None:
            self._update(GENERATION, self._moved(self.donors.models[giver].json(GENERATION), giver))
        for section in self._sections():
            section |= self._moved(section, 0)
        return giver

    def _moved(self, settings: Json, donor: int) -> Json:
        group = self.group_of.get(donor)

        def moved(value: Any) -> Any:
            if isinstance(value, list):
                return [new for new in map(moved, value) if new is not None]
            token = group.token(value) if group else None
            return value if token is None else self.ids.get(token)

        return {key: moved(value) for key, value in settings.items() if holds_ids(key)}

    def _sections(self) -> list[Json]:
        return [self.config, *filter(None, [self.config.get("text_config")])]

    def _set_template(self, template: Any) -> None:
        self.files.pop("chat_template.json", None)
        self.files.pop("chat_template.jinja", None)
        self._update(SETTINGS, {"chat_template": template})
        if isinstance(template, str):
            self.files["chat_template.jinja"] = template.encode()

    def _set_roles(self, chat: Chat, own: TokenizerGroup) -> None:
        """The tokenizer, config.json and generation_config.json all name the same first and last tokens."""
        if lacking := [token for token in chat.stops if token not in self.ids]:
            warn(
                f"The chat template ends answers with {lacking[0]}, which the output's vocabulary lacks, so they may"
                " not stop. Set `tokenizer: {source: union}`, or add it under `tokenizer.tokens`."
            )
        stops = [t for t in chat.stops if t in self.ids] or [t for t in own.stops if t in self.ids]
        bos = chat.bos if chat.bos in self.ids else own.roles.get("bos")
        ids: Json = {"bos_token_id": self.ids[bos]} if bos in self.ids else {}
        roles = {"bos_token": bos} if ids and bos != own.roles.get("bos") else {}
        if stops:
            ids["eos_token_id"] = [self.ids[token] for token in stops] if len(stops) > 1 else self.ids[stops[0]]
            roles |= {"eos_token": stops[0]} if stops[0] != own.roles.get("eos") else {}
        self._update(SETTINGS, roles)
        if "special_tokens_map.json" in self.files:
            self._update("special_tokens_map.json", roles)
        self._update(GENERATION, ids)
        for section in self._sections():
            section |= ids

    def _ids_beyond_rows(self) -> Iterator[tuple[str, str]]:
        rows = self._sections()[-1].get("vocab_size")
        if not isinstance(rows, int):
            return
        # A text-only Gemma 3 shares its tokenizer with the models that see, and so names an image token with no row.
        placeholders = [self._json(SETTINGS).get(f"{medium}_token") for medium in ("image", "audio", "video")]
        has_tokenizer = not self.files.keys().isdisjoint(TOKENIZER_FILES)
        if has_tokenizer and (beyond := [t for t, i in self.ids.items() if i >= rows and t not in placeholders]):
            cause = (
                f"The tokenizer has {len(beyond):,} ids beyond the {rows:,} rows of the embedding, as for {beyond[0]}."
            )
            yield (
                cause,
                "Add `tokenizer: {source: base}` to drop them, or name the model as the source to give them rows.",
            )
        for name, settings in [(GENERATION, self._json(GENERATION)), *(("config.json", s) for s in self._sections())]:
            for key in filter(holds_ids, settings):
                if ids := [i for i in as_ids(settings[key]) if isinstance(i, int) and i >= rows]:
                    cause = f"`{key}` in the output's {name} would be {ids[0]}, beyond its {rows:,} rows."
                    yield cause, "Mend it in the model that the file comes from."


def _names_tokens(key: str, value: Any) -> bool:
    if key.endswith("_special_tokens"):
        return isinstance(value, list | dict)
    return key.endswith("_token") and isinstance(value, str | dict)
