"""Cuts a run into segments, at each amendment and wherever a stage has other data or another batch shape."""

from collections.abc import Sequence
from itertools import takewhile

from upath import UPath

from graft.core.errors import InputError
from graft.core.hosts import Hosts
from graft.core.progress import note
from graft.core.storage import Json
from graft.trainer.amendments import config_after
from graft.trainer.config import TrainConfig
from graft.trainer.held_out_texts import held_out_texts, source_names
from graft.trainer.job import Segment
from graft.trainer.run_data import RunData, StageData
from graft.trainer.run_state import RunState
from graft.trainer.train_output import TrainOutput


def next_segment(
    data: RunData, run: RunState, first_step: int, job: TrainOutput, cache: UPath, hosts: Hosts
) -> tuple[TrainConfig, Segment, Sequence[StageData]]:
    """Tokenizes for the rest of a run that began at `first_step`.

    Returns the config that holds for its next steps, their segment, and what each stage that is left will read.
    """
    amendments: list[Json] = job.remembered.get("amendments", [])
    config, amended_after = config_after(run.step, amendments, data.config)
    if amended_after:
        note(f"Steps {run.step + 1} to {amended_after} take the settings that held before the amendment.")
    run, reads = data.tokenize(config, run, cache, hosts)
    for key, value in data.sources.save().items():
        job.replace(key, value)
    stages, index = run.plan(config), min(reads)
    if run.step > stages[-1].steps[-1]:
        raise InputError(f"{job.path} has taken {run.step:,} steps, which is past that budget.", "Ask for more epochs.")

    def is_alike(other: int) -> bool:
        return _reading(config, other) == _reading(config, index)

    first = min(takewhile(is_alike, range(index, -1, -1)))
    last = max(takewhile(is_alike, range(index, len(stages))))
    start = max(
        first_step, stages[first].steps[0], *(each["step"] + 1 for each in amendments if each["step"] <= run.step)
    )
    end = min(stages[last].steps[-1], amended_after or stages[-1].steps[-1])
    settings, names = config.at_stage(index), source_names(config)
    segment = Segment(
        stage=index,
        steps=range(start, end + 1),
        mixture=reads[index].mixture,
        source_names=[names[source.path] for source in settings.data],
        sources=data.sources.to_json(),
        epoch_tokens=run.epoch_tokens,
        is_last=not amended_after and last == len(stages) - 1,
        held_out=held_out_texts(data, settings, job.path),
    )
    return config, segment, list(reads.values())


def _reading(config: TrainConfig, index: int) -> object:
    stage = config.all_stages[index]
    return stage.data, stage.sequence_length, stage.batch_size, config.mixes_by_size(index)
