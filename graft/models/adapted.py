"""An adapter's folder, and a base with an adapter as one model."""

from dataclasses import dataclass, replace
from functools import cached_property

from upath import UPath

from graft.core.errors import InputError
from graft.models.adapter import Adapted
from graft.models.adapter_settings import AdapterSettings
from graft.models.config import ModelConfig, is_token_id_key
from graft.models.folder import Model
from graft.models.shards import Shards
from graft.models.tokenizer.files import GENERATION_CONFIG, TokenizerFiles, is_tokenizer_file
from graft.weights.dtypes import parse_dtype
from graft.weights.reader import Checkpoint
from graft.weights.training import TRAIN_CONFIG

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class Adapter(Model):
    """A PEFT adapter's own folder."""

    def _shards(self, configured: str | None) -> Shards:
        names = self.file_names()
        found = [self.entry.name] if self.entry else [name for name in ADAPTER_FILES if name in names]
        if not found:
            raise InputError(f"{self.name} has no {ADAPTER_FILES[0]}.", "Download or copy the adapter again.")
        return Shards(found[:1])


@dataclass(frozen=True, kw_only=True)
class WithAdapter(Model):
    """A base with an adapter applied. `folder` is the one with the tokenizer: the adapter's if it has one."""

    base: Model
    adapter: Model

    def _read_config(self) -> ModelConfig:
        assert isinstance(self.stored, Adapted)
        if not self.base.config:
            return self.base.config
        config = self.stored.adapt_config(self.base.config)
        config = config.with_dtype(self._out_dtype) if self._out_dtype else config
        stated = self.adapter.json(GENERATION_CONFIG) if self._has_own_generation_config else {}
        ids = {key: value for key, value in stated.items() if is_token_id_key(key) and key in config.stated_values}
        return config.with_text_values(ids) if ids else config

    @property
    def owns_folder(self) -> bool:
        return self.base.owns_folder

    @property
    def is_pipeline(self) -> bool:
        return False

    @property
    def is_training_checkpoint(self) -> bool:
        return False

    def part(self, name: str) -> Model:
        cause = f"{self.base.name} holds several models, and an adapter applies to one."
        raise InputError(cause, f"Name it, as in {self.base.name.rstrip('/')}/{name}+{self.adapter.name}.")

    def tree(self) -> dict[str, int]:
        own = [GENERATION_CONFIG] if self._has_own_generation_config else []
        return self.base.tree() | {name: self.adapter.tree()[name] for name in own}

    def fetch(self, names: list[str]) -> None:
        self.base.fetch([name for name in names if name != GENERATION_CONFIG or not self._has_own_generation_config])

    @property
    def on_hub(self) -> bool:
        return self.base.on_hub or self.adapter.on_hub

    def file(self, name: str) -> UPath:
        if name == GENERATION_CONFIG and self._has_own_generation_config:
            return self.adapter.file(name)
        own = is_tokenizer_file(name) and self.folder == self.adapter.folder
        if own and "chat_template" in name:  # saving a tokenizer leaves out the template that its processor has
            own = self._has_own_template
        return (self.adapter if own else self.base).file(name)

    @cached_property
    def _has_own_generation_config(self) -> bool:
        """Whether the adapter brings the stop tokens that go with its tokenizer."""
        return self.folder == self.adapter.folder and GENERATION_CONFIG in self.adapter.file_names()

    @cached_property
    def _has_own_template(self) -> bool:
        in_files = any("chat_template" in name for name in self.adapter.file_names())
        return in_files or bool(TokenizerFiles(self.adapter).tokenizer_config.get("chat_template"))

    def download(self) -> None:
        self.base.download()
        self.adapter.download()
        self._opened.clear()

    def kept_locally(self) -> Model:
        return replace(self, base=self.base.kept_locally(), adapter=self.adapter.kept_locally())

    def weights_as(self, dtype: str) -> Checkpoint:
        return self._adapted(dtype)

    @cached_property
    def _out_dtype(self) -> str | None:
        """The type in which a LoRA run writes its model, if the adapter is one's checkpoint and that states a type."""
        stated = self.adapter.is_training_checkpoint and self.adapter.json(TRAIN_CONFIG).get("out_dtype")
        return parse_dtype(stated) if stated else None

    def _open_stored(self) -> Checkpoint:
        return self._adapted(self._out_dtype)

    def _adapted(self, dtype: str | None) -> Adapted:
        settings = AdapterSettings(self.adapter.json(ADAPTER_CONFIG), self.adapter.name)
        adapted = Adapted(self.base.weights, self.base.config, self.adapter.weights, settings)
        if dtype:
            adapted.round_to(dtype)
        return adapted
