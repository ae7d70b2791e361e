"""`graft train`: continued pretraining, from a model folder to a model folder."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from upath import UPath

from graft.core.corpus import check_corpus
from graft.core.errors import InputError, Problems, RunDiverged
from graft.core.hosts import THIS_PROCESS, Host, Hosts
from graft.core.output import read_record
from graft.core.progress import note, warn
from graft.core.storage import Json, Location, list_names, locate, write_whole
from graft.models.architecture import Architecture
from graft.models.decoder import StoredDecoder, open_decoder
from graft.models.families import check_trainable
from graft.models.fingerprint import fingerprint_model, fingerprint_reference
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.lora_checkpoint import read_base_record
from graft.models.tokenizer.files import TokenizerFiles
from graft.models.tokenizer.new_tokens import read_new_token_ids
from graft.models.tokenizer.portable import require_one_spelling
from graft.models.writing.completion import is_complete, mark_complete
from graft.models.writing.self_check import check_output
from graft.models.writing.side_files import side_files
from graft.trainer.amendments import amended
from graft.trainer.config import TrainConfig
from graft.trainer.data import DamagedCache
from graft.trainer.data.mixture import document_lengths
from graft.trainer.data.pins import Pin
from graft.trainer.data.run_sources import RunSources
from graft.trainer.evaluation.suite import training_tasks
from graft.trainer.hardware import choose_platform, host_memory, temporary_env
from graft.trainer.job import TrainJob
from graft.trainer.metrics import check_wandb, read_metrics
from graft.trainer.planning.data_preview import long_position, report_long_positions
from graft.trainer.planning.run import PlannedRun
from graft.trainer.planning.step_plan import check_shapes
from graft.trainer.planning.storage import check_disk, check_host_memory
from graft.trainer.resume import (
    RunHistory,
    check_changes,
    check_links,
    decoder_record,
    first_trained_skip,
    starting_state,
)
from graft.trainer.run_data import RunData
from graft.trainer.run_state import RunState, saved_config
from graft.trainer.segments import next_segment
from graft.trainer.stages import check_stages
from graft.trainer.starting_model import check_base_stays, check_same_model, find_model, open_run_decoder
from graft.trainer.topology import Topology
from graft.trainer.train_output import TrainOutput

__all__ = ["TrainConfig", "train"]

_SLOW_TOKENS = 8_000_000  # past this, a trial start of JAX is quicker than tokenizing
_CACHE_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n"  # the standard mark by which backup tools skip a cache


@dataclass(frozen=True)
class _Inputs:
    """A run's checked inputs."""

    decoder: StoredDecoder
    data: RunData
    run: PlannedRun
    start: RunState | None  # None if the starting model is gone, and `decoder` is a checkpoint of the run


def train(
    config: TrainConfig, out: Location, hosts: Hosts = THIS_PROCESS, profile: bool = False, amend: bool = False
) -> Json:
    """Trains a model into `out`. Calling it again resumes from the newest checkpoint, or returns the finished result.

    Args:
        config: The model, the data and the settings.
        out: A new or empty folder, a gs:// location, or the folder of an earlier attempt.
        hosts: Where the work runs. By default that is this process.
        profile: Whether to write a trace of a few steps to `out/profile`.
        amend: Whether to apply a changed schedule, budget, mix or list of stages from the newest checkpoint on.

    Returns:
        `model` (the folder `out/model`), `steps`, `skipped_steps` (how many of those changed nothing), `tokens` (of the
        others), the last `loss`, and `device`. With `lora`, also `adapter` (the folder `out/adapter`).

    Raises:
        InputError: The config, the model or the data is wrong, or does not match the run in `out`.
        JobError: The run diverged, or a checkpoint could not be written.
        Interrupted: SIGTERM stopped the run. The same call resumes it.
        KeyboardInterrupt: Ctrl-C stopped the run, which saved first. The same call resumes it.
    """
    if config.sweep:
        raise InputError("`train` runs one arm, and this config has a `sweep`.", "Call `graft.commands.sweep.sweep`.")
    history = RunHistory(locate(out))
    job = TrainOutput(config, history, amend)
    if finished := _finished_result(config, job, history):
        note(f"{job.path} is already finished.")
        return finished
    inputs = _check_run(config, job, history, amend)
    check_hosts(inputs.run, hosts)
    with _claim(job, amend):
        try:
            result = _tokenize_and_train(inputs, job, hosts, profile)
        except DamagedCache as error:
            warn(f"{error.cause} That text is tokenized again, and the run resumes from its newest checkpoint.")
            result = _tokenize_and_train(inputs, job, hosts, profile)
        losses = [line["loss"] for line in read_metrics(job.path) if line["loss"] is not None]
        return mark_complete(job, {"model": str(job.path / "model"), **result, "loss": losses[-1] if losses else None})


def prepare(
    config: TrainConfig,
    out: Location,
    tokenizer_of: str | None = None,
    amend: bool = False,
    hosts: Hosts = THIS_PROCESS,
) -> None:
    """Fills the token cache, so that no accelerator waits for it. The model need not exist yet."""
    history = RunHistory(locate(out))
    job = TrainOutput(config, history, amend)
    job.check()
    with _claim(job, amend):
        if tokenizer_of not in (None, config.model) and not history.has_started:
            if config.restart:  # it goes on from a place in the data that is not known yet
                return
            model, run = open_model(tokenizer_of or config.model), RunState()
        else:
            model, _ = find_model(config, job.remembered, history)
            run = history.run_state or starting_state(config, model)
        data = RunData(config, job.sources or job.sources_from(run.sources), model)
        data.check(run)
        data.report(next_segment(data, run, 1, job, _token_cache(job, hosts), hosts)[2])


def preflight(config: TrainConfig, out: Location, amend: bool = False) -> Json | None:
    """Runs all the checks that need no device. Returns the result if the run is already finished."""
    history = RunHistory(locate(out))
    job = TrainOutput(config, history, amend)
    result = _finished_result(config, job, history)
    if not result:
        _check_run(config, job, history, amend)
    return result


def has_steps_left(config: TrainConfig, out: Location) -> bool:
    """Tells, from the records alone, whether `out` lacks a model of the step at which `config` ends."""
    result = read_record(locate(out)).get("result")
    return not result or result.get("steps") != (RunHistory(locate(out)).run_state or RunState()).last_step(config)


def planned_run(config: TrainConfig, out: Location | None) -> PlannedRun:
    """Returns the run as the planner knows it. If `out` is None, it is a new run."""
    if out is None:
        return _planned(config, open_decoder(open_model(config.model)))
    history = RunHistory(locate(out))
    remembered = read_record(history.path).get("remembered", {}) if history.has_started else {}
    model, _ = find_model(config, remembered, history)
    run = _planned(config, open_run_decoder(model, history))
    return replace(run, steps_done=int(history.newest_checkpoint.name)) if history.newest_checkpoint else run


def checked_run(config: TrainConfig, out: Location | None) -> PlannedRun:
    """Returns `planned_run`'s run, unless its settings would suit no hardware."""
    run = planned_run(config, out)
    for stage in run.config.shapes:
        check_shapes(stage, run.arch)
    return run


def output(config: TrainConfig, out: Location, amend: bool = False) -> TrainOutput:
    """Returns the run's output folder, with the settings that may change in it."""
    return TrainOutput(config, RunHistory(locate(out)), amend)


def check(config: TrainConfig, new_tokens_to_come: bool = False, earlier: Sequence[TrainConfig] = ()) -> StoredDecoder:
    """Checks the data and the model, which a recipe may first expand, and train in the `earlier` runs."""
    with Problems() as problems:
        with problems.checking():
            _check_without_model(config)
        with _with_data_problems(config, problems):
            decoder = open_decoder(open_model(config.model))
        for run in earlier:
            decoder = decoder.with_rope(run.rope, run.longest_sequence)
        with problems.checking():
            _check_decoder(config, decoder, new_tokens_to_come)
        if not new_tokens_to_come or not _needs_own_tokenizer(config):
            with problems.checking():
                sources = RunSources({}, None, config.valid_fraction or 0)
                RunData(config, sources, decoder.model, decoder.tokenizer).check(RunState())
        if not earlier:  # else the model only stands in for a checkpoint
            starting_state(config, decoder.model)
    return decoder


def check_settings(config: TrainConfig, model: Model, arch: Architecture, new_tokens_to_come: bool = False) -> None:
    """Refuses the settings that no hardware could run with this model. It reads no weights."""
    with Problems() as problems:
        with problems.checking():
            check_trainable(model.config)
        for stage in config.shapes:
            with problems.checking():
                check_shapes(stage, arch)
        new_ids = range(1) if new_tokens_to_come else read_new_token_ids(model)
        if config.optimizer.new_token_lr_scale != 1 and not new_ids:
            cause = f"`new_token_lr_scale` is set, but {model.name} has no new tokens."
            problems.add(cause, "Start from the output of `graft expand`, or remove that key.")
        check_stages(config, arch, new_ids)


def check_hosts(run: PlannedRun, hosts: Hosts) -> None:
    """Checks that every host has the run's accelerator, sees those that it holds, and has the memory for a save."""
    list(hosts.spread(partial(_check_host, run, hosts.count), range(hosts.count)))


def find_topology(accelerator: str, hosts: Hosts = THIS_PROCESS) -> Topology:
    """Starts JAX on the hosts, and returns the devices that a run would get."""
    return hosts.together(partial(_topology_on_host, accelerator))[0]


def describe_host(accelerator: str) -> tuple[Topology, int]:
    """Returns the devices and the memory that a run would get on this host alone."""
    return _topology_on_host(accelerator, Host()), host_memory()


def _planned(config: TrainConfig, decoder: StoredDecoder, data: RunData | None = None) -> PlannedRun:
    tensors = decoder.model.weights.tensors
    carried_bytes = sum(tensors[name].nbytes for name in decoder.carried_tensors)
    arch = decoder.with_rope(config.rope, config.longest_sequence).architecture
    return PlannedRun(config, arch, decoder.architecture.max_position_embeddings, carried_bytes, data=data)


def _check_host(run: PlannedRun, host_count: int, host: int) -> None:
    if choose_platform(run.config.accelerator) != "cpu":  # whose memory the step's own estimate counts
        check_host_memory(run, host_count, host_memory())


def _finished_result(config: TrainConfig, job: TrainOutput, history: RunHistory) -> Json | None:
    """Returns the result of a finished run. Its starting model and its data may be gone, but must not have changed."""
    try:
        job.check()
    except InputError:  # `_check_run` reports it, with all else
        return None
    if not job.result:
        return None
    run, old = history.run_state or RunState(), saved_config(job.record["settings"])
    asks_for_the_same = (run.last_step(config), config.out_dtype) == (run.last_step(old), old.out_dtype)
    if not asks_for_the_same or first_trained_skip(config, history) or not is_complete(job.path):
        return None
    if job.changes(config.changeable_keys):
        cause = f"{job.path} has taken all its steps, so an amendment would change nothing."
        raise InputError(cause, "Give it more steps too, or use `graft branch` on an earlier checkpoint.")
    job.check_inputs()
    if job.sources:
        job.sources.check_unchanged(config.sources)
    return job.result


def _check_run(config: TrainConfig, job: TrainOutput, history: RunHistory, amend: bool) -> _Inputs:
    """Checks the folder and the inputs, and then that the disk has room for a new run."""
    with Problems() as problems:
        with problems.checking():
            check_changes(job, config, history, amend)
            check_links(job.path)
        if job.path.protocol == "s3":
            problems.add(f"Orbax cannot keep checkpoints in {job.path}.", "Train into a gs:// bucket or onto a disk.")
        resumes = not problems.errors and history.has_started
        remembered = job.remembered if resumes else {}
        with problems.checking():
            _check_without_model(config)
        with _with_data_problems(config, problems):
            model, is_original = find_model(config, remembered, history)
            decoder = open_run_decoder(model, history)
        with problems.checking():
            _check_decoder(config, decoder)
            if not history.has_started:
                require_one_spelling(TokenizerFiles(model))
        if is_original:
            with problems.checking():
                check_same_model(config, decoder, remembered, history)
        if config.lora and not history.has_started:
            with problems.checking():
                check_base_stays(model)
        start = None
        if is_original:
            start = starting_state(config, model, is_checked=bool(job.record) and history.has_started)
        state = history.run_state or start or RunState()
        data = RunData(config, (resumes and job.sources) or job.sources_from(state.sources), model, decoder.tokenizer)
        data.check(state)
    run = _planned(config, decoder, data)
    if not history.has_started:
        check_disk(run, job.path)
    return _Inputs(decoder, data, run, start)


def _check_without_model(config: TrainConfig) -> None:
    with Problems() as problems:
        for path in config.valid.values():
            with problems.checking():
                check_corpus(path, config.evaluation.text_field)
        if config.logging.wandb_project:
            check_wandb()


@contextmanager
def _with_data_problems(config: TrainConfig, problems: Problems) -> Iterator[None]:
    """If the model cannot be opened, the data still gets the checks that need no tokenizer."""
    try:
        yield
    except InputError:
        for source in config.sources:
            with problems.checking():
                if source.format == "text" and source.on_bad_record == "error":
                    check_corpus(source.path, source.text_field, "train")
                else:
                    Pin.of(source)
        raise


def _needs_own_tokenizer(config: TrainConfig) -> bool:
    """Whether the data may hold tokens that an expansion has yet to add."""
    return bool(config.chat_template) or any(source.format == "tokens" for source in config.sources)


def _check_decoder(config: TrainConfig, decoder: StoredDecoder, new_tokens_to_come: bool = False) -> None:
    decoder = decoder.with_rope(config.rope, config.longest_sequence)
    with Problems() as problems:
        with problems.checking():
            check_settings(config, decoder.model, decoder.architecture, new_tokens_to_come)
        with problems.checking():
            tensors = [decoder.model.weights.tensors[name] for name in (*decoder.tensors, *decoder.carried_tensors)]
            check_output(tensors, side_files(decoder.model), decoder.config)
        with problems.checking():
            training_tasks(config, decoder)


@contextmanager
def _claim(job: TrainOutput, amend: bool) -> Iterator[None]:
    """Holds a checked folder. An amendment is stored together with the new settings."""
    history = RunHistory(job.path)
    if amend and job.record and history.has_started:
        step, earlier = history.run_state.step if history.run_state else 0, job.remembered.get("amendments", [])
        amendments = amended(earlier, job.record["settings"], job.config, step)
        job.remembered_with_settings = {"amendments": amendments}
        if amendments and amendments[-1] not in earlier:
            note(
                f"Amending the run after step {step}:" + "".join(f"\n    {each}" for each in amendments[-1]["changes"])
            )
    elif not job.record and history.run_state:  # a checkpoint that was copied in
        parent = read_base_record(job.path / "checkpoints" / str(history.run_state.step)).get("run")
        parent = None if parent == str(job.path) else parent
        job.remembered_with_settings = {"parent": {"run": parent, "step": history.run_state.step}}
    with job.claim():
        job.reopen()
        if not history.has_started:
            job.forget()
        yield


def _tokenize_and_train(inputs: _Inputs, job: TrainOutput, hosts: Hosts, profile: bool) -> Json:
    decoder, data, start = inputs.decoder, inputs.data, inputs.start
    pinned = decoder.model.pinned
    if start:
        job.replace("model", pinned)
        job.replace("weights", fingerprint_model(decoder.model).to_json())
        job.remember("decoder", lambda: decoder_record(decoder))
        if start.step:
            parent = str(decoder.model.folder.parent.parent) if decoder.model.is_training_checkpoint else None
            job.remember("parent", lambda: {"run": parent, "step": start.step})
    job.replace("directory", os.getcwd())  # from which `graft branch` follows relative paths
    config = data.config.model_copy(update={"model": pinned})
    work = TrainJob(config, inputs.run.arch, job.path, fingerprint_reference(pinned).content, start, profile=profile)
    if data.chat:
        work = replace(work, tokenizer_files=data.chat.model_files(decoder.model))
    shapes = {(stage.sequence_length, stage.batch_size) for stage in config.shapes}
    if len(shapes) > 1 or inputs.run.steps * inputs.run.config.tokens_per_step > _SLOW_TOKENS:
        hosts.together(partial(_check_on_host, work))
    cache, result, is_first = _token_cache(job, hosts), None, True
    while not result:
        run = RunHistory(job.path).run_state or start or RunState()
        config, segment, stages = next_segment(data, run, start.step + 1 if start else 1, job, cache, hosts)
        if is_first:
            data.report(stages)
            longest = max(stages, key=lambda stage: stage.mixture.mix.length)
            if (position := long_position(inputs.run)) and longest.sequences:
                report_long_positions(
                    inputs.run, document_lengths(longest.mixture, longest.sequences, position).share_past
                )
        work = replace(work, config=config.model_copy(update={"model": pinned}), segment=segment)
        result = hosts.together(partial(_train_on_host, work))[0]
        work, is_first = replace(work, profile=False), False
    if "diverged" in result:
        raise RunDiverged(result["diverged"]["cause"], result["diverged"]["fix"])
    return result


def _token_cache(job: TrainOutput, hosts: Hosts) -> UPath:
    cache = locate(job.config.token_cache or job.path / "tokens")
    write_whole(cache / "CACHEDIR.TAG", _CACHE_TAG)
    list(hosts.spread(partial(_check_visible, [job.path, cache]), range(hosts.count)))
    return cache


def _check_visible(folders: list[UPath], host: int) -> None:
    for folder in folders:
        if not list_names(folder):
            raise InputError(f"A host cannot see {folder}.", "Use a bucket, or a disk that every host has.")


def _topology_on_host(accelerator: str, host: Host) -> Topology:
    with temporary_env():  # importing JAX sets variables
        from graft.trainer.devices import require_held_devices, use_devices

        with use_devices(accelerator, host) as topology:
            require_held_devices(topology)
            return topology


def _check_on_host(job: TrainJob, host: Host) -> None:
    with temporary_env():  # importing JAX sets variables
        from graft.trainer.train import check_on_host

        check_on_host(job, host)


def _train_on_host(job: TrainJob, host: Host) -> Json:
    with temporary_env():  # importing JAX sets variables
        from graft.trainer.train import train_on_host

        return train_on_host(job, host)
