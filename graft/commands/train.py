"""`graft train`: continued pretraining, from a model folder to a model folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from upath import UPath

from graft.core.corpus import check_corpus
from graft.core.errors import InputError, Problems
from graft.core.hosts import THIS_PROCESS, Host, Hosts
from graft.core.output import Output
from graft.core.progress import note
from graft.core.storage import Json, Location, is_file, list_names, locate, write_whole
from graft.models.lookup import open_model
from graft.models.tokenizer.new_rows import read_new_rows
from graft.trainer.config import TrainConfig
from graft.trainer.data import Mixture, TokenizedSource, check_unchanged, pin_sources, tokenize
from graft.trainer.hardware import choose_platform
from graft.trainer.metrics import check_wandb, read_metrics
from graft.trainer.model.stored import StoredDecoder, open_decoder
from graft.trainer.planning.disk import check_disk
from graft.trainer.restart import restart_point
from graft.trainer.resuming import check_changes, decoder_identity, has_started, newest_checkpoint
from graft.trainer.stages import last_step, trainable

__all__ = ["TrainConfig", "train"]

_SLOW_CORPUS_BYTES = 30_000_000  # past this, a trial start of JAX is quicker than tokenizing
_CACHE_TAG = b"Signature: 8a477f597d28d172789f06886806bc55\n"  # the standard mark by which backup tools skip a cache


def train(config: TrainConfig, out: Location, hosts: Hosts = THIS_PROCESS, profile: bool = False) -> Json:
    """Trains, or goes on training, into `out`. Returns the model folder, steps, tokens, last loss and devices."""
    if finished := _result(config, out):
        note(f"{locate(out)} is already finished.")
        return finished
    stored = _check_run(config, out)
    if not has_started(locate(out)):
        check_disk(config, stored.architecture, locate(out))
    check_devices(config, hosts)
    with _claim(config, out) as job:
        pinned = config.model_copy(update={"model": job.remember("model", lambda: stored.model.pinned)})
        job.remember("decoder", lambda: decoder_identity(stored))
        sources = _tokenize(pinned, stored, job, hosts)
        device = hosts.together(partial(_train_on_host, pinned, sources, job.path, profile))[0]
        losses, steps = [line["loss"] for line in read_metrics(job.path) if line["loss"] is not None], last_step(config)
        result = {"model": str(job.path / "model"), "steps": steps, "tokens": steps * config.tokens_per_step}
        return job.finish(result | {"loss": losses[-1] if losses else None, "device": device})


def prepare(config: TrainConfig, out: Location, tokenizer_of: str | None = None) -> None:
    """Fills the token cache in this process, so that no accelerator waits for it. The model need not exist yet."""
    with _claim(config, out) as job:
        model = job.record["remembered"].get("model") or tokenizer_of or config.model
        files = job.remember("data", lambda: pin_sources(config.data))
        check_unchanged(files)
        tokenize(config.data, files, open_decoder(open_model(model)).codec, _cache(config, job), THIS_PROCESS)


def preflight(config: TrainConfig, out: Location) -> Json | None:
    """All the checks that need no device. Returns the result if the run is already finished."""
    if not (result := _result(config, out)):
        _check_run(config, out)
    return result


def output(config: TrainConfig, out: Location) -> Output:
    """Until a step has been taken there is nothing to lose, so any setting may change."""
    settings, path = config.model_dump(mode="json"), locate(out)
    safe = config.changeable_keys if has_started(path) else settings
    return Output(out, "train", settings, safe, adopts=["checkpoints"] if newest_checkpoint(path) else [])


def check(config: TrainConfig, rows_to_come: bool = False) -> StoredDecoder:
    """`rows_to_come` says that the model stands in for one that an earlier stage will expand."""
    with Problems() as problems:
        valid = [(path, config.evaluation.text_field) for path in config.valid.values()]
        for path, field in [(source.path, source.text_field) for source in config.data] + valid:
            with problems.checking():
                check_corpus(path, field)
        if config.logging.wandb_project:
            with problems.checking():
                check_wandb()
        stored = open_decoder(open_model(config.model))
        restart_point(config, stored.model)
        for stage in config.stages if not rows_to_come else []:
            trainable(stage.train, stored.architecture, read_new_rows(stored.model))
        if config.sequence_length > (context := stored.architecture.context):
            cause = f"sequence_length is {config.sequence_length}, but {config.model} has {context} positions."
            problems.add(cause, "Lower it, or raise max_position_embeddings in a copy of the model's config.json.")
    return stored


def check_devices(config: TrainConfig, hosts: Hosts) -> None:
    list(hosts.spread(choose_platform, [config.accelerator] * hosts.count))


def _result(config: TrainConfig, out: Location) -> Json | None:
    """A finished run needs neither its model nor its data."""
    job = output(config, out)
    with suppress(InputError):  # `_check_run` reports it, with all else
        job.check()
        if job.result and job.result["steps"] == last_step(config) and is_file(job.path / "model" / "config.json"):
            check_changes(job, config)
            return job.result
    return None


def _check_run(config: TrainConfig, out: Location) -> StoredDecoder:
    """Returns the starting model: for a run under way, the one that it pinned."""
    job = output(config, out)
    with Problems() as problems:
        with problems.checking():
            check_changes(job, config)
        if job.path.protocol == "s3":
            problems.add(f"Orbax cannot keep checkpoints in {job.path}.", "Train into a gs:// bucket or onto a disk.")
        first = job.record.get("remembered", {}) if not problems.errors and has_started(job.path) else {}
        stored = check(config.model_copy(update={"model": first.get("model", config.model)}))
        if "decoder" in first and first["decoder"] != decoder_identity(stored):
            cause = f"The config or the vocabulary of {config.model} has changed since {job.path} was started."
            problems.add(cause, "Put the original model back to resume, or choose another output folder.")
    return stored


@contextmanager
def _claim(config: TrainConfig, out: Location) -> Iterator[Output]:
    with output(config, out).claim() as job:
        job.reopen()
        if not has_started(job.path):
            job.forget()
        yield job


def _tokenize(config: TrainConfig, stored: StoredDecoder, job: Output, hosts: Hosts) -> list[TokenizedSource]:
    files = job.remember("data", lambda: pin_sources(config.data))
    check_unchanged(files)
    if sum(file["size"] for source in files for file in source["files"]) > _SLOW_CORPUS_BYTES:
        hosts.together(partial(_check_on_host, config, job.path))
    cache = _cache(config, job)
    list(hosts.spread(partial(_reach, [job.path, cache]), range(hosts.count)))
    sources = tokenize(config.data, files, stored.codec, cache, hosts)
    epochs = Mixture(sources, config.sequence_length, config.seed).epochs(last_step(config) * config.batch_size)
    for path, count in epochs.items():
        note(f"The run will see {count:.3g} epochs of {path}.")
    return sources


def _cache(config: TrainConfig, job: Output) -> UPath:
    cache = locate(config.token_cache) if config.token_cache else job.path / "tokens"
    write_whole(cache / "CACHEDIR.TAG", _CACHE_TAG)
    return cache


def _reach(folders: list[UPath], host: int) -> None:
    if unseen := [str(folder) for folder in folders if not list_names(folder)]:
        raise InputError(f"A host cannot see {unseen[0]}.", "Use a bucket, or a disk that every host has.")


def _check_on_host(config: TrainConfig, out: UPath, host: Host) -> None:
    from graft.trainer.job import TrainJob, check_on_host

    check_on_host(TrainJob(config, [], out), host)


def _train_on_host(config: TrainConfig, sources: list[TokenizedSource], out: UPath, profile: bool, host: Host) -> str:
    from graft.trainer.job import TrainJob, train_on_host

    return train_on_host(TrainJob(config, sources, out, profile), host)
