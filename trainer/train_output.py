"""The output folder of `graft train`. It knows a corpus by what the run has read of it, which may be very little."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from graft.core.config import RefKind
from graft.core.corpus_files import list_corpus, one_of_each_access
from graft.core.errors import InputError
from graft.core.fingerprint import FileFingerprint, Fingerprint
from graft.core.output import ALL_KEYS
from graft.core.storage import Json, is_folder
from graft.models.output import ModelOutput
from graft.trainer.amendments import AMENDABLE_KEYS
from graft.trainer.config import TrainConfig
from graft.trainer.data.run_sources import RunSources
from graft.trainer.resume import RunHistory

ARMS = "arms"  # the folder of a sweep's runs
AMEND = "To change the run from its newest checkpoint on, add `--amend`."


class TrainOutput(ModelOutput):
    config: TrainConfig

    def __init__(self, config: TrainConfig, history: RunHistory, amend: bool = False) -> None:
        safe = (*config.changeable_keys, *(AMENDABLE_KEYS if amend else ()))
        # Before the first step nothing can be lost.
        super().__init__(
            history.path,
            "train",
            config,
            safe if history.has_started else ALL_KEYS,
            history.own_names,
        )
        self.remembered_with_settings: Json = {}  # it is stored together with the settings that it explains
        self._has_started, self._is_checked = history.has_started, False
        self._sources: RunSources | None = None

    @property
    def sources(self) -> RunSources | None:
        """The sources that earlier attempts have trained on, as of the last `check`."""
        if not self._sources and self._has_started and self.remembered.get("data"):
            self._sources = self.sources_from(self.remembered)
        return self._sources

    def sources_from(self, stored: Json) -> RunSources:
        return RunSources(stored, self.private / "data", self.config.valid_fraction or 0)

    def check(self) -> None:
        """Also refuses a sweep's folder to a single run, and to go on if another job has trained since a check."""
        earlier = self.record.get("attempt", 0) if self._is_checked else None
        super().check()
        self._is_checked = True
        if not self.config.sweep and self.record.get("settings", {}).get("sweep") and is_folder(self.path / ARMS):
            raise InputError(f"{self.path} holds a sweep.", "Put `sweep` back, or choose another output folder.")
        if earlier is not None and earlier != self.record.get("attempt", 0) and RunHistory(self.path).has_started:
            raise InputError(f"Another job has just written to {self.path}.", "Run the command again.")

    def _changed_settings_fix(self) -> str:
        if self.changes((*self.safe, *AMENDABLE_KEYS)):
            return f"{super()._changed_settings_fix()} `--amend` changes only the schedule, the stages and the data."
        return f"{AMEND} To resume it as it was, undo the change."

    def _references(self, skip: Collection[str] = ()) -> dict[str, tuple[RefKind, str]]:
        return super()._references([*skip, *self.config.sources_by_key])

    def _is_same_input(self, key: str, old: Any) -> bool:
        if source := self.config.sources_by_key.get(key):
            return bool(self.sources and self.sources.has_moved(old, source))
        return super()._is_same_input(key, old)

    def _other_inputs(self) -> dict[str, Fingerprint]:
        """Names enough of each local source's files to tell how private it is."""
        found = {}
        for path in {source.path for source in self.config.sources if "://" not in source.path}:
            with suppress(InputError):  # the command says what is wrong
                files = one_of_each_access(list_corpus(path))
                found[path] = Fingerprint({str(n): FileFingerprint(0, "", path=file) for n, file in enumerate(files)})
        return found

    def _save(self) -> None:
        self.record["remembered"] |= self.remembered_with_settings
        self.remembered_with_settings = {}
        super()._save()
