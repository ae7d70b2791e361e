"""An adapter's folder, and a base with an adapter as one model."""

from dataclasses import dataclass, replace
from functools import cached_property

from upath import UPath

from graft.core.errors import InputError
from graft.models.adapter import Adapted
from graft.models.adapter_settings import AdapterSettings
from graft.models.config import ModelConfig
from graft.models.folder import Model
from graft.models.shards import Shards
from graft.models.tokenizer.files import TokenizerFiles, is_tokenizer_file
from graft.weights.reader import Checkpoint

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
        return self.stored.adapt_config(self.base.config) if self.base.config else self.base.config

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
        return self.base.tree()

    def fetch(self, names: list[str]) -> None:
        self.base.fetch(names)

    @property
    def on_hub(self) -> bool:
        return self.base.on_hub or self.adapter.on_hub

    def file(self, name: str) -> UPath:
        own = is_tokenizer_file(name) and self.folder == self.adapter.folder
        if own and "chat_template" in name:  # saving a tokenizer leaves out the template that its processor has
            own = self._has_own_template
        return (self.adapter if own else self.base).file(name)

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

    def _open_stored(self) -> Checkpoint:
        settings = AdapterSettings(self.adapter.json(ADAPTER_CONFIG), self.adapter.name)
        return Adapted(self.base.weights, self.base.config, self.adapter.weights, settings)
