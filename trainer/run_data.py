"""The data of a run's stages, without JAX: it is checked and sampled, and then tokenized as far as the run reads."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from upath import UPath

from graft.core.errors import InputError, Problems
from graft.core.hosts import Hosts
from graft.core.progress import note, warn
from graft.models.folder import Model
from graft.models.tokenizer.conversations import ChatFormat, chat_format
from graft.models.tokenizer.reader import Tokenizer, load_tokenizer
from graft.trainer.config import TrainConfig
from graft.trainer.data import Mix, Mixture, TokenizedSource
from graft.trainer.data.cache import SourceCache
from graft.trainer.data.encoders import Encoder, encoder_for
from graft.trainer.data.held_out import hash_corpora
from graft.trainer.data.pins import Pin
from graft.trainer.data.run_sources import RunSources
from graft.trainer.data.sample import Sample, sample_source
from graft.trainer.data.whole import WholePin, find_whole, tokenize_whole
from graft.trainer.run_state import RunState

MANY_CUT = 0.1  # of a source's conversations
_LEFT_OUT = {
    "empty": "null or empty",
    "malformed": "malformed",
    "in_valid": "also in `valid`",
    "held_out": "held out",
    "short": "too short",
    "without_answer": "with no answer within a sequence",
}


@dataclass(frozen=True)
class StageData:
    """What one stage reads."""

    mixture: Mixture
    sequences: range  # of the run, which the stage has yet to read


class RunData:
    def __init__(
        self, config: TrainConfig, sources: RunSources, model: Model, tokenizer: Tokenizer | None = None
    ) -> None:
        self.config, self.sources, self.model = config, sources, model
        self.tokenizer = tokenizer or load_tokenizer(model)
        self._samples: dict[tuple[int, int], Sample] = {}

    @cached_property
    def chat(self) -> ChatFormat | None:
        """The format that the run teaches, and that its model gets."""
        config = self.config
        has_read_chat = any(entry["reading"].get("format") == "chat" for entry in self.sources.entries)
        if not config.changes_tokenizer_files and not has_read_chat:
            return None
        return chat_format(self.model, self.tokenizer, config.chat_template, plain=config.lora is not None)

    @cached_property
    def valid_hashes(self) -> str:
        return hash_corpora(self.config.valid.values(), self.config.evaluation.text_field)

    def numbers(self, stage: TrainConfig) -> list[int]:
        """Pins the sources of a stage, which is a result of `TrainConfig.at_stage`."""
        return self.sources.numbers(stage.data, lambda: self.valid_hashes)

    def check(self, run: RunState) -> None:
        """Reads the held-out texts, finds the sources of the stages that are left, and samples the new ones."""
        with Problems() as problems:
            try:
                _ = self.valid_hashes
            except InputError as error:
                problems.add(error.cause, error.mend)
                self.valid_hashes = ""
            for stage in run.stages_left(self.config):
                settings = self.config.at_stage(stage.index)
                with problems.checking():
                    for number in self.numbers(settings):
                        with problems.checking():
                            if number >= self.sources.known:
                                self.sample(number, settings.sequence_length)

    def sample(self, number: int, sequence_length: int) -> Sample:
        if (number, sequence_length) not in self._samples:
            pin = self.sources.pins[number]
            pin = pin if isinstance(pin, Pin) else Pin.of(pin.source)
            sample = sample_source(pin, self.encoder(number, sequence_length), self.sources.held_out(number))
            self._samples[number, sequence_length] = sample
        return self._samples[number, sequence_length]

    def encoder(self, number: int, sequence_length: int) -> Encoder:
        return encoder_for(self.sources.pins[number].source, self.tokenizer, self.chat, sequence_length)

    def tokenize(
        self, config: TrainConfig, run: RunState, cache: UPath, hosts: Hosts
    ) -> tuple[RunState, dict[int, StageData]]:
        """Tokenizes what the stages that are left will read. Returns the run with its epochs' sizes, and those stages.

        `config` may be one that held before an amendment.
        """
        tokens = _Tokenized(self, cache, hosts, run.raw_text)
        epoch_tokens = dict(enumerate(run.epoch_tokens))
        for stage in run.stages_left(config):
            if config.all_stages[stage.index].epochs:
                epoch_tokens[stage.index] = sum(tokens.sizes(config.at_stage(stage.index)))
        run = replace(run, epoch_tokens=tuple(epoch_tokens.get(index, 0) for index in range(len(config.all_stages))))
        stages, mix, first = {}, run.mix, run.sequences
        for stage in run.stages_left(config):
            settings = config.at_stage(stage.index)
            numbers, length = self.numbers(settings), settings.sequence_length
            weights = tokens.sizes(settings) if config.mixes_by_size(stage.index) else [s.weight for s in settings.data]
            read = tokens.up_to(mix, first, numbers, length)
            mix = mix.changed(first, length, tuple(zip(numbers, weights, strict=True)), read)
            end = first + max(0, stage.steps[-1] - max(run.step, stage.steps[0] - 1)) * settings.batch_size
            mixture = Mixture(tokens.up_to(mix, end, numbers, length), mix, config.seed)
            stages[stage.index], first = StageData(mixture, range(first, end)), end
        return run, stages

    def report(self, stages: Sequence[StageData]) -> None:
        """Says what the run will see of each source, and what it leaves out."""
        if self.chat and self.chat.name:
            note(f"Conversations use the {self.chat.name} chat template, which the trained model gets.")
        last = {number: stage for stage in stages for number, _ in stage.mixture.mix.weights}
        for number, stage in last.items():
            mix, source = stage.mixture.mix, stage.mixture.sources[number]
            sample = self._samples.get((number, mix.length))
            tokens = mix.cursors_at(stage.sequences.stop)[number].sequences * mix.length
            if source.is_whole:
                note(f"The run will see {tokens / source.tokens:.3g} epochs of {source.path}.")
            elif sample and sample.tokens:
                epochs = tokens / sample.tokens
                note(f"The run will see about {epochs:.2g} epochs of {source.path}, and tokenizes only that part.")
            for sentence in _findings(source, sample):
                note(sentence)
            cut = source.counts.get("truncated", 0) + source.counts.get("without_answer", 0)
            if cut > MANY_CUT * source.counts.get("records", 0):
                warn(f"Many conversations of {source.path} exceed {mix.length:,} tokens. Raise `sequence_length`.")
            if source.counts.get("padding", 0) > max(source.tokens / 2, mix.length):
                warn(f"Most tokens of {source.path} are padding, as files are packed one by one. Join its small files.")


def _findings(source: TokenizedSource, sample: Sample | None) -> Iterator[str]:
    counts = source.counts
    if left_out := [f"{counts[key]:,} {reason}" for key, reason in _LEFT_OUT.items() if counts.get(key)]:
        yield f"Left out of the {counts['records']:,} records read from {source.path}: {', '.join(left_out)}."
    if counts.get("truncated"):
        yield f"{counts['truncated']:,} conversations of {source.path} are truncated to the sequence length."
    if sample and sample.duplicates:
        share = f"{sample.duplicates / sample.documents:.1%} of the documents of {source.path} are duplicates"
        yield f"{share}." if sample.is_whole else f"At least {share}, by a sample of {sample.documents:,}."


class _Tokenized:
    """The tokens of a run's sources, which grow as they are asked for."""

    def __init__(self, data: RunData, cache: UPath, hosts: Hosts, raw_text: bool) -> None:
        self.data, self.cache, self.hosts, self.raw_text = data, cache, hosts, raw_text
        self._found: dict[str, TokenizedSource] = {}

    def sizes(self, stage: TrainConfig) -> list[int]:
        """Returns the tokens in each whole source of a stage."""
        return [self._source(number, stage.sequence_length, math.inf).tokens for number in self.data.numbers(stage)]

    def up_to(self, mix: Mix, sequence: int, numbers: list[int], length: int) -> dict[int, TokenizedSource]:
        """Returns these sources, each as far as the run has read it by that sequence."""
        read = {number: math.prod(cursor) for number, cursor in mix.cursors_at(sequence).items()}
        return {number: self._source(number, length, read.get(number, 0) + 1) for number in numbers}

    def _source(self, number: int, length: int, tokens: float) -> TokenizedSource:
        encoder = self.data.encoder(number, length)
        key = f"{number} {encoder.key}"
        if key not in self._found or not (self._found[key].is_whole or self._found[key].tokens >= tokens):
            self._found[key] = self._tokenize(number, encoder, tokens)
        return self._found[key]

    def _tokenize(self, number: int, encoder: Encoder, tokens: float) -> TokenizedSource:
        sources, tokenizer, held_out = self.data.sources, self.data.tokenizer, self.data.sources.held_out(number)
        pin = sources.pins[number]
        is_new = isinstance(pin, Pin) and "content" not in sources.entries[number]
        if is_new and (whole := find_whole(pin.source, tokenizer, self.cache, held_out)):
            sources.read_whole(number, pin := whole)
        if isinstance(pin, WholePin):
            tokenizer = tokenizer.without_config_bos() if self.raw_text else tokenizer
            return tokenize_whole(pin, tokenizer, self.cache, self.hosts, compose=not self.raw_text)
        return SourceCache(self.cache, pin, encoder, held_out).tokenized(tokens, self.hosts)
