"""`graft train`: continued pretraining, from a model folder to a model folder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from upath import UPath

from graft.core.corpus import check_corpus
from graft.core.errors import InputError, Problems
from graft.core.hosts import THIS_PROCESS, Host, Hosts
from graft.core.output import ALL_KEYS, Output
from graft.core.progress import note
from graft.core.storage import Json, Location, is_file, list_names, locate, write_whole
from graft.models.architecture import Architecture
from graft.models.config import CONFIG_FILE
from graft.models.decoder import StoredDecoder, open_decoder
from graft.models.lookup import open_model
from graft.models.tokenizer.new_tokens import read_new_token_ids
from graft.models.tokenizer.reader import load_tokenizer
from graft.trainer.config import TrainConfig
from graft.trainer.data import Mixture, TokenizedSource, check_unchanged, pin_sources, tokenize
from graft.trainer.hardware import choose_platform, temporary_env
from graft.trainer.metrics import check_wandb, read_metrics
from graft.trainer.planning.estimates import check_disk
from graft.trainer.resume import RunHistory, check_changes, decoder_record, is_same_decoder, restart_point
from graft.trainer.stages import last_step, trainable_params

__all__ = ["TrainConfig", "train"]

_SLOW_CORPUS_BYTES = 30_000_000  # past this, a trial start of JAX is quicker than tokenizing
_CACHE_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n"  # the standard mark by which backup tools skip a cache


def train(config: TrainConfig, out: Location, hosts: Hosts = THIS_PROCESS, profile: bool = False) -> Json:
    """Trains a model into `out`. Calling it again resumes from the newest checkpoint, or returns the finished result.

    Args:
        config: The model, the data and the settings.
        out: A new or empty folder, a gs:// location, or the folder of an earlier attempt.
        hosts: Where the work runs. By default that is this process.
        profile: Whether to write a trace of a few steps to `out/profile`.

    Returns:
        `model` (the folder `out/model`), `steps`, `tokens`, the last `loss`, and `device`.

    Raises:
        InputError: The config, the model or the data is wrong, or does not match the run in `out`.
        JobError: The run diverged, or a checkpoint could not be written.
        Interrupted: SIGTERM stopped the run. The same call resumes it.
    """
    history = RunHistory(locate(out))
    job = _output(config, history)
    if finished := _finished_result(config, job, history):
        note(f"{job.path} is already finished.")
        return finished
    decoder = _check_run(config, job, history)
    if not history.has_started:
        carried_bytes = sum(decoder.model.weights.tensors[name].nbytes for name in decoder.carried_tensors)
        check_disk(config, decoder.architecture, carried_bytes, job.path)
    check_devices(config, hosts)
    with _claim(config, job.path) as job:
        pinned = config.model_copy(update={"model": job.remember("model", lambda: decoder.model.pinned)})
        job.remember("decoder", lambda: decoder_record(decoder))
        sources = _tokenize(pinned, decoder, job, hosts)
        device = hosts.together(partial(_train_on_host, pinned, decoder.architecture, job.path, sources, profile))[0]
        losses = [line["loss"] for line in read_metrics(job.path) if line["loss"] is not None]
        steps = last_step(config)
        result = {"model": str(job.path / "model"), "steps": steps, "tokens": steps * config.tokens_per_step}
        return job.finish(result | {"loss": losses[-1] if losses else None, "device": device})


def prepare(config: TrainConfig, out: Location, tokenizer_of: str | None = None) -> None:
    """Fills the token cache in this process, so that no accelerator waits for it. The model need not exist yet."""
    with _claim(config, locate(out)) as job:
        model = open_model(job.remembered.get("model") or tokenizer_of or config.model)
        tokenize(config.data, _pinned_data(config, job), load_tokenizer(model), _token_cache(config, job), THIS_PROCESS)


def preflight(config: TrainConfig, out: Location) -> Json | None:
    """Runs all the checks that need no device. Returns the result if the run is already finished."""
    history = RunHistory(locate(out))
    job = _output(config, history)
    result = _finished_result(config, job, history)
    if not result:
        _check_run(config, job, history)
    return result


def output(config: TrainConfig, out: Location) -> Output:
    """Returns the run's output folder, with the settings that may change in it."""
    return _output(config, RunHistory(locate(out)))


def check(config: TrainConfig, new_tokens_to_come: bool = False) -> StoredDecoder:
    """Checks the data and the model. With `new_tokens_to_come`, an earlier stage of a recipe will expand the model."""
    with Problems() as problems:
        valid = [(path, config.evaluation.text_field) for path in config.valid.values()]
        for path, field in [(source.path, source.text_field) for source in config.data] + valid:
            with problems.checking():
                check_corpus(path, field)
        if config.logging.wandb_project:
            with problems.checking():
                check_wandb()
        decoder = open_decoder(open_model(config.model))
        restart_point(config, decoder.model)
        if not new_tokens_to_come:
            for stage in config.stages:
                trainable_params(stage.train, decoder.architecture, read_new_token_ids(decoder.model))
        positions = decoder.architecture.max_position_embeddings
        if config.sequence_length > positions:
            cause = f"sequence_length is {config.sequence_length}, but {config.model} has {positions} positions."
            problems.add(cause, "Lower it, or raise max_position_embeddings in a copy of the model's config.json.")
    return decoder


def check_devices(config: TrainConfig, hosts: Hosts) -> None:
    """Checks that every host has the accelerator that the config asks for."""
    list(hosts.spread(choose_platform, [config.accelerator] * hosts.count))


def _output(config: TrainConfig, history: RunHistory) -> Output:
    safe = config.changeable_keys if history.has_started else ALL_KEYS  # before the first step nothing can be lost
    return Output(history.path, "train", config, safe, adopts=["checkpoints"] if history.newest_checkpoint else [])


def _finished_result(config: TrainConfig, job: Output, history: RunHistory) -> Json | None:
    """Returns the result of a finished run, which needs neither its starting model nor its data."""
    with suppress(InputError):  # `_check_run` reports it, with all else
        job.check()
        if job.result and job.result["steps"] == last_step(config) and is_file(job.path / "model" / CONFIG_FILE):
            check_changes(job, config, history)
            return job.result
    return None


def _check_run(config: TrainConfig, job: Output, history: RunHistory) -> StoredDecoder:
    """Checks the folder and the inputs. Returns the starting model: for a run under way, the one that it pinned."""
    with Problems() as problems:
        with problems.checking():
            check_changes(job, config, history)
        if job.path.protocol == "s3":
            problems.add(f"Orbax cannot keep checkpoints in {job.path}.", "Train into a gs:// bucket or onto a disk.")
        remembered = job.remembered if not problems.errors and history.has_started else {}
        decoder = check(config.model_copy(update={"model": remembered.get("model", config.model)}))
        if "decoder" in remembered and not is_same_decoder(remembered["decoder"], decoder):
            cause = f"The config or the vocabulary of {config.model} has changed since {job.path} was started."
            problems.add(cause, "Put the original model back to resume, or choose another output folder.")
    return decoder


@contextmanager
def _claim(config: TrainConfig, out: UPath) -> Iterator[Output]:
    with output(config, out).claim() as job:
        job.reopen()
        if not RunHistory(out).has_started:  # asked again, as another attempt may have held the folder until now
            job.forget()
        yield job


def _pinned_data(config: TrainConfig, job: Output) -> list[Json]:
    pinned = job.remember("data", lambda: pin_sources(config.data))
    check_unchanged(pinned)
    return pinned


def _tokenize(config: TrainConfig, decoder: StoredDecoder, job: Output, hosts: Hosts) -> list[TokenizedSource]:
    pinned = _pinned_data(config, job)
    if sum(file["size"] for source in pinned for file in source["files"]) > _SLOW_CORPUS_BYTES:
        hosts.together(partial(_check_on_host, config, decoder.architecture, job.path))
    cache = _token_cache(config, job)
    list(hosts.spread(partial(_check_visible, [job.path, cache]), range(hosts.count)))
    sources = tokenize(config.data, pinned, decoder.tokenizer, cache, hosts)
    epochs = Mixture(sources, config.sequence_length, config.seed).epochs(last_step(config) * config.batch_size)
    for path, count in epochs.items():
        note(f"The run will see {count:.3g} epochs of {path}.")
    return sources


def _token_cache(config: TrainConfig, job: Output) -> UPath:
    cache = locate(config.token_cache) if config.token_cache else job.path / "tokens"
    write_whole(cache / "CACHEDIR.TAG", _CACHE_TAG)
    return cache


def _check_visible(folders: list[UPath], host: int) -> None:
    for folder in folders:
        if not list_names(folder):
            raise InputError(f"A host cannot see {folder}.", "Use a bucket, or a disk that every host has.")


def _check_on_host(config: TrainConfig, arch: Architecture, out: UPath, host: Host) -> None:
    with temporary_env():  # importing JAX sets variables
        from graft.trainer.train import TrainJob, check_on_host

        check_on_host(TrainJob(config, arch, out), host)


def _train_on_host(
    config: TrainConfig, arch: Architecture, out: UPath, sources: Sequence[TokenizedSource], profile: bool, host: Host
) -> str:
    with temporary_env():  # importing JAX sets variables
        from graft.trainer.train import TrainJob, train_on_host

        return train_on_host(TrainJob(config, arch, out, sources, profile), host)
