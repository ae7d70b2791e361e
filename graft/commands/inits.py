"""The keys of `graft expand` that start the new rows, and the init that they choose."""

from functools import partial
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from graft.core.config import Config
from graft.core.errors import InputError, Problems
from graft.core.progress import warn

if TYPE_CHECKING:
    from graft.commands.expand import ExpandConfig
    from graft.models.folder import Model
    from graft.tokenizer.embeddings import Init
    from graft.trainer.model.stored import StoredDecoder

_RUN_THE_MODEL = ("calibrated", "distill")
_READ_THE_CORPUS = (*_RUN_THE_MODEL, "focus")


class InitKeys(Config):
    init: Literal["calibrated", "distill", "focus", "mean", "omp"] | None = None
    init_tokens: int | None = Field(default=None, ge=256)
    donor: str | None = None
    untie: bool = False


def check_init(config: "ExpandConfig", model: "Model") -> None:
    name = _wanted(config)
    with Problems() as problems:
        if name in _READ_THE_CORPUS and not config.corpus:
            problems.add(f"The init `{name}` has no `corpus` to read.", "Give one, or set `init` to mean.")
        if config.init_tokens and name not in _RUN_THE_MODEL:
            cause = f"`init_tokens` has no effect on the init `{name}`, which runs no model."
            problems.add(cause, "Leave it out, or set `init` to calibrated or distill.")
        if name == "omp" and not config.donor:
            problems.add("The init `omp` has no `donor`.", "Name a model whose tokenizer has the new language.")
        elif name == "omp" and config.donor:
            with problems.checking():
                _check_donor(config.donor, model)
        elif config.donor and not config.transplant:
            problems.add(f"The init `{name}` has no use for a `donor`.", "Leave it out, or set `init` to omp.")
        if config.init in _RUN_THE_MODEL:
            _open_to_run(model, name)


def choose_init(config: "ExpandConfig", model: "Model") -> tuple[str, "Init"]:
    from graft.models.lookup import open_model
    from graft.tokenizer.init.focus import focus
    from graft.tokenizer.init.mean import mean
    from graft.tokenizer.init.omp import omp

    name = _wanted(config)
    if name == "mean":
        return name, mean
    if name == "focus":
        return name, partial(focus, seed=config.seed)
    if name == "omp":
        return name, partial(omp, donor=open_model(str(config.donor)))
    try:
        stored = _open_to_run(model, name)
    except InputError as error:  # only the default gets here: `check_init` has refused an init that was named
        warn(f"{error.cause} The new rows start at `mean` instead, which needs more training.")
        return "mean", mean

    from graft.trainer.embedding_init.calibrated import calibrated
    from graft.trainer.embedding_init.distill import distill

    run = distill if name == "distill" else calibrated
    return name, partial(run, stored=stored, tokens=config.init_tokens, seed=config.seed)


def _wanted(config: "ExpandConfig") -> str:
    if config.init:
        return config.init
    if config.donor:
        return "omp"
    return "calibrated" if config.corpus and (config.add or config.words) else "mean"


def _open_to_run(model: "Model", name: str) -> "StoredDecoder":
    from graft.trainer.model.stored import open_decoder

    try:
        return open_decoder(model)
    except InputError as error:
        causes = " ".join(problem.cause for problem in getattr(error, "errors", [error]))
        cause = f"The init `{name}` runs the model, and graft cannot run this one. {causes}"
        raise InputError(cause, "Set `init` to mean, focus or omp.") from None


def _check_donor(reference: str, model: "Model") -> None:
    from graft.models.lookup import open_model
    from graft.models.tokenizer.reader import read_tokenizer
    from graft.tokenizer.init.omp import anchors
    from graft.tokenizer.tables import vocabulary_tensors

    donor = open_model(reference)
    vocabulary_tensors(donor)
    anchors(read_tokenizer(model), donor)
