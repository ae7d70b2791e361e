"""`graft train`: continued pretraining, from a model folder to a model folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from upath import UPath

from graft.core.corpus import check_corpus
from graft.core.errors import InputError, Problems
from graft.core.fingerprint import compare
from graft.core.hosts import THIS_PROCESS, Host, Hosts
from graft.core.output import ALL_KEYS, read_record
from graft.core.progress import note, warn
from graft.core.storage import Json, Location, is_file, is_folder, list_names, locate, write_whole
from graft.models.adapted import ADAPTER_CONFIG, ADAPTER_FILES
from graft.models.architecture import Architecture
from graft.models.decoder import StoredDecoder, open_decoder
from graft.models.families import check_trainable, read_architecture
from graft.models.fingerprint import fingerprint_model, fingerprint_reference
from graft.models.folder import Model
from graft.models.lookup import open_model
from graft.models.output import ModelOutput
from graft.models.tokenizer.files import TokenizerFiles
from graft.models.tokenizer.new_tokens import read_new_token_ids
from graft.models.tokenizer.portable import require_one_spelling
from graft.models.tokenizer.reader import Tokenizer, load_tokenizer
from graft.models.writing.completion import is_complete, mark_complete
from graft.models.writing.self_check import check_output
from graft.models.writing.side_files import side_files
from graft.trainer.config import TrainConfig
from graft.trainer.data import (
    DamagedCache,
    Mixture,
    TokenizedSource,
    content_of,
    document_lengths,
    find_again,
    pin_sources,
    tokenize,
)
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
    is_same_decoder,
    starting_state,
)
from graft.trainer.run_state import RunState, saved_config
from graft.trainer.stages import check_stages
from graft.trainer.topology import Topology

__all__ = ["TrainConfig", "train"]

_SLOW_CORPUS_BYTES = 30_000_000  # past this, a trial start of JAX is quicker than tokenizing
_CACHE_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n"  # the standard mark by which backup tools skip a cache


@dataclass(frozen=True)
class _Inputs:
    """A run's checked inputs."""

    decoder: StoredDecoder
    run: PlannedRun
    start: RunState | None  # None if the starting model is gone, and `decoder` is a checkpoint of the run


def train(config: TrainConfig, out: Location, hosts: Hosts = THIS_PROCESS, profile: bool = False) -> Json:
    """Trains a model into `out`. Calling it again resumes from the newest checkpoint, or returns the finished result.

    Args:
        config: The model, the data and the settings.
        out: A new or empty folder, a gs:// location, or the folder of an earlier attempt.
        hosts: Where the work runs. By default that is this process.
        profile: Whether to write a trace of a few steps to `out/profile`.

    Returns:
        `model` (the folder `out/model`), `steps`, `skipped_steps` (how many of those changed nothing), `tokens` (of the
        others), the last `loss`, and `device`. With `lora`, also `adapter` (the folder `out/adapter`).

    Raises:
        InputError: The config, the model or the data is wrong, or does not match the run in `out`.
        JobError: The run diverged, or a checkpoint could not be written.
        Interrupted: SIGTERM stopped the run. The same call resumes it.
        KeyboardInterrupt: Ctrl-C stopped the run, which saved first. The same call resumes it.
    """
    history = RunHistory(locate(out))
    job = _output(config, history)
    if finished := _finished_result(config, job, history):
        note(f"{job.path} is already finished.")
        return finished
    inputs = _check_run(config, job, history)
    check_hosts(inputs.run, hosts)
    with _claim(config, job.path) as job:
        try:
            result = _tokenize_and_train(config, inputs, job, hosts, profile)
        except DamagedCache as error:
            warn(f"{error.cause} That text is tokenized again, and the run resumes from its newest checkpoint.")
            result = _tokenize_and_train(config, inputs, job, hosts, profile)
        losses = [line["loss"] for line in read_metrics(job.path) if line["loss"] is not None]
        return mark_complete(job, {"model": str(job.path / "model"), **result, "loss": losses[-1] if losses else None})


def prepare(config: TrainConfig, out: Location, tokenizer_of: str | None = None) -> None:
    """Fills the token cache in this process, so that no accelerator waits for it. The model need not exist yet."""
    with _claim(config, locate(out)) as job:
        history, pinned = RunHistory(job.path), _pinned_data(config, job)
        if tokenizer_of not in (None, config.model) and not history.has_started:
            model, run = open_model(tokenizer_of or config.model), RunState()
        else:
            model, _ = _find_model(config, job.remembered, history)
            run = history.run_state or starting_state(config, model, lambda: pinned)
        _tokenize(config, pinned, load_tokenizer(model), run, job, THIS_PROCESS)


def preflight(config: TrainConfig, out: Location) -> Json | None:
    """Runs all the checks that need no device. Returns the result if the run is already finished."""
    history = RunHistory(locate(out))
    job = _output(config, history)
    result = _finished_result(config, job, history)
    if not result:
        _check_run(config, job, history)
    return result


def planned_run(config: TrainConfig, out: Location | None) -> PlannedRun:
    """Returns the run as the planner knows it. If `out` is None, it is a new run."""
    if out is None:
        return _planned(config, open_decoder(open_model(config.model)))
    history = RunHistory(locate(out))
    remembered = read_record(history.path).get("remembered", {}) if history.has_started else {}
    model, _ = _find_model(config, remembered, history)
    run = _planned(config, _open_decoder(model, history))
    return replace(run, steps_done=int(history.newest_checkpoint.name)) if history.newest_checkpoint else run


def checked_run(config: TrainConfig, out: Location | None) -> PlannedRun:
    """Returns `planned_run`'s run, unless its settings would suit no hardware."""
    run = planned_run(config, out)
    check_shapes(config, run.arch)
    return run


def output(config: TrainConfig, out: Location) -> ModelOutput:
    """Returns the run's output folder, with the settings that may change in it."""
    return _output(config, RunHistory(locate(out)))


def check(config: TrainConfig, new_tokens_to_come: bool = False, earlier: Sequence[TrainConfig] = ()) -> StoredDecoder:
    """Checks the data and the model, which a recipe may first expand, and train in the `earlier` runs."""
    with Problems() as problems:
        with problems.checking():
            _check_texts(config)
        decoder = open_decoder(open_model(config.model))
        for run in earlier:
            decoder = decoder.with_rope(run.rope, run.sequence_length)
        with problems.checking():
            _check_decoder(config, decoder, new_tokens_to_come)
        starting_state(config, decoder.model, partial(pin_sources, config.data))
    return decoder


def check_settings(config: TrainConfig, model: Model, arch: Architecture, new_tokens_to_come: bool = False) -> None:
    """Refuses the settings that no hardware could run with this model. It reads no weights."""
    with Problems() as problems:
        with problems.checking():
            check_trainable(model.config)
        with problems.checking():
            check_shapes(config, arch)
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


def _planned(config: TrainConfig, decoder: StoredDecoder) -> PlannedRun:
    tensors = decoder.model.weights.tensors
    carried_bytes = sum(tensors[name].nbytes for name in decoder.carried_tensors)
    arch = decoder.with_rope(config.rope, config.sequence_length).architecture
    return PlannedRun(config, arch, decoder.architecture.max_position_embeddings, carried_bytes)


def _check_host(run: PlannedRun, host_count: int, host: int) -> None:
    if choose_platform(run.config.accelerator) != "cpu":  # whose memory the step's own estimate counts
        check_host_memory(run, host_count, host_memory())


def _output(config: TrainConfig, history: RunHistory) -> ModelOutput:
    safe = config.changeable_keys if history.has_started else ALL_KEYS  # before the first step nothing can be lost
    return ModelOutput(history.path, "train", config, safe, adopts=history.own_names)


def _finished_result(config: TrainConfig, job: ModelOutput, history: RunHistory) -> Json | None:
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
    if config.lora and not all(is_file(job.path / "adapter" / name) for name in (ADAPTER_CONFIG, ADAPTER_FILES[0])):
        return None
    job.check_inputs()
    if "data" in job.remembered:
        find_again(config.data, job.remembered["data"], allow_gone=True)
    return job.result


def _check_run(config: TrainConfig, job: ModelOutput, history: RunHistory) -> _Inputs:
    """Checks the folder and the inputs, and then that the disk has room for a new run."""
    with Problems() as problems:
        with problems.checking():
            check_changes(job, config, history)
            check_links(job.path)
        if job.path.protocol == "s3":
            problems.add(f"Orbax cannot keep checkpoints in {job.path}.", "Train into a gs:// bucket or onto a disk.")
        remembered = job.remembered if not problems.errors and history.has_started else {}
        pinned = None
        with problems.checking():
            _check_texts(config)
            pinned = find_again(config.data, remembered["data"]) if "data" in remembered else None
        model, is_original = _find_model(config, remembered, history)
        decoder = _open_decoder(model, history)
        with problems.checking():
            _check_decoder(config, decoder)
            if not history.has_started:
                require_one_spelling(TokenizerFiles(model))
        if is_original:
            with problems.checking():
                _check_same_model(config, decoder, remembered, history)
        start = starting_state(config, model, lambda: pinned or pin_sources(config.data)) if is_original else None
    run = _planned(config, decoder)
    if not history.has_started:
        check_disk(run, job.path)
    return _Inputs(decoder, run, start)


def _check_texts(config: TrainConfig) -> None:
    with Problems() as problems:
        valid = [(path, config.evaluation.text_field) for path in config.valid.values()]
        for path, field in [(source.path, source.text_field) for source in config.data] + valid:
            with problems.checking():
                check_corpus(path, field)
        if config.logging.wandb_project:
            check_wandb()


def _check_decoder(config: TrainConfig, decoder: StoredDecoder, new_tokens_to_come: bool = False) -> None:
    decoder = decoder.with_rope(config.rope, config.sequence_length)
    with Problems() as problems:
        with problems.checking():
            check_settings(config, decoder.model, decoder.architecture, new_tokens_to_come)
        with problems.checking():
            tensors = [decoder.model.weights.tensors[name] for name in (*decoder.tensors, *decoder.carried_tensors)]
            check_output(tensors, side_files(decoder.model), decoder.config)


def _find_model(config: TrainConfig, remembered: Json, history: RunHistory) -> tuple[Model, bool]:
    """Returns the starting model and True. If that is gone, a checkpoint has all that the run needs of it."""
    path, pin = locate(config.model), remembered.get("model")
    references = [config.model]
    if pin and not is_folder(path) and not is_file(path):
        # A Hub id stays at its pinned commit. The pin of BASE+ADAPTER may also hold a path from before a move.
        references = [pin, config.model] if "+" in pin else [pin]
    for reference in references:
        with suppress(InputError):
            if (model := open_model(reference)).weights.tensors:
                return model, True
    for folder, run in history.intact_checkpoints():
        with suppress(InputError):
            if run.dtypes and (model := open_model(folder)).weights.tensors:
                return model, False
    return open_model(references[-1]), True  # whose faults are then reported with all others


def _open_decoder(model: Model, history: RunHistory) -> StoredDecoder:
    """Opens the decoder. A run under way finishes with the RoPE settings that it began with, even if ambiguous."""
    return open_decoder(model, read_architecture(model.config.settled()) if history.has_started else None)


def _check_same_model(config: TrainConfig, decoder: StoredDecoder, remembered: Json, history: RunHistory) -> None:
    """Refuses another starting model than that of the run, or of a checkpoint that was copied into the folder."""
    record = remembered.get("decoder")
    if not record and history.run_state and not config.lora:  # with LoRA, the trainer compares all the weights
        checkpoint, _ = next(history.intact_checkpoints())
        record = decoder_record(open_decoder(open_model(checkpoint)))
    # A new date alone is no change here: a run under way takes its weights from its checkpoints.
    has_other_weights = (
        "weights" in remembered and compare(remembered["weights"], fingerprint_model(decoder.model)).differs
    )
    if has_other_weights or (record and not is_same_decoder(record, decoder, config)):
        cause = f"The starting model {decoder.model.name} has changed since {history.path} was started."
        raise InputError(cause, "Put the original model back to resume, or choose another output folder.")


@contextmanager
def _claim(config: TrainConfig, out: UPath) -> Iterator[ModelOutput]:
    with output(config, out).claim() as job:
        job.reopen()
        if not RunHistory(out).has_started:  # asked again, as another attempt may have held the folder until now
            job.forget()
        yield job


def _pinned_data(config: TrainConfig, job: ModelOutput) -> list[Json]:
    earlier = job.remembered.get("data")
    pinned = find_again(config.data, earlier) if earlier else pin_sources(config.data)
    job.replace("data", pinned)
    return pinned


def _tokenize_and_train(config: TrainConfig, inputs: _Inputs, job: ModelOutput, hosts: Hosts, profile: bool) -> Json:
    decoder = inputs.decoder
    work = _train_job(inputs.run, decoder, job.path)
    if inputs.start:
        job.replace("model", decoder.model.pinned)
        job.replace("weights", fingerprint_model(decoder.model).to_json())
        job.remember("decoder", lambda: decoder_record(decoder))
    pinned = _pinned_data(config, job)
    if sum(file["size"] for source in pinned for file in source["files"]) > _SLOW_CORPUS_BYTES:
        hosts.together(partial(_check_on_host, work))
    run = RunHistory(job.path).run_state or inputs.start or RunState()
    sources = _tokenize(config, pinned, decoder.tokenizer, run, job, hosts)
    sequences = run.sequences + (run.last_step(config) - run.step) * config.batch_size
    for path, count in Mixture(sources, config.sequence_length, config.seed).epochs(sequences).items():
        note(f"The run will see {count:.3g} epochs of {path}.")
    if position := long_position(inputs.run):
        report_long_positions(inputs.run, document_lengths(sources, config.sequence_length, position).share_past)
    work = replace(work, start=inputs.start, sources=sources, data=list(map(content_of, pinned)), profile=profile)
    return hosts.together(partial(_train_on_host, work))[0]


def _tokenize(
    config: TrainConfig, pinned: list[Json], tokenizer: Tokenizer, run: RunState, job: ModelOutput, hosts: Hosts
) -> list[TokenizedSource]:
    cache = locate(config.token_cache) if config.token_cache else job.path / "tokens"
    write_whole(cache / "CACHEDIR.TAG", _CACHE_TAG)
    list(hosts.spread(partial(_check_visible, [job.path, cache]), range(hosts.count)))
    if run.raw_text:
        tokenizer = tokenizer.without_config_bos()
    return tokenize(config.data, pinned, tokenizer, cache, hosts, compose=not run.raw_text)


def _check_visible(folders: list[UPath], host: int) -> None:
    for folder in folders:
        if not list_names(folder):
            raise InputError(f"A host cannot see {folder}.", "Use a bucket, or a disk that every host has.")


def _train_job(run: PlannedRun, decoder: StoredDecoder, out: UPath) -> TrainJob:
    pinned = run.config.model_copy(update={"model": decoder.model.pinned})
    return TrainJob(pinned, run.arch, out, fingerprint_reference(pinned.model).content)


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
