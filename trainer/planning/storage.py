"""The disk space and the host memory that a run's checkpoints take."""

import math
import os

from upath import UPath

from graft.core.errors import InputError
from graft.core.progress import warn
from graft.core.sizes import format_size
from graft.core.storage import free_bytes, is_local, list_names, locate, nearest_folder, require_room
from graft.models.params import parameter_count
from graft.trainer.config import TrainConfig
from graft.trainer.data.cache import ROOM_FIX
from graft.trainer.planning.data_preview import preview_data
from graft.trainer.planning.estimates import state_size
from graft.trainer.planning.run import PlannedRun
from graft.trainer.stages import last_step, plan_stages, state_table

BUFFER_FACTOR = 1.1  # a save needs this many times the state, for the buffers of its writes
TOKEN_BYTES = 100  # that each token takes in the tokenizer's files, which every checkpoint has


def checkpoint_bytes(run: PlannedRun) -> int:
    """Estimates one checkpoint's size."""
    return _state_bytes(run) + (0 if run.config.lora else run.carried_bytes)


def max_output_bytes(run: PlannedRun) -> int:
    """Estimates the most that the output folder can hold. Saving by the clock may save at any step."""
    return _output_bytes(run, last_step(run.config) if run.config.checkpoint.every_minutes else _scheduled_saves(run))


def check_disk(run: PlannedRun, out: UPath, arms: int = 1) -> None:
    """Refuses disks that cannot hold a new run's checkpoints and tokens. A cache that exists may have the tokens."""
    fix = "Make room, lower `checkpoint.keep`, or write to another disk."
    cache, needed = locate(run.config.token_cache or out / "tokens"), arms * _output_bytes(run, _scheduled_saves(run))
    needed += (
        arms * (min(_scheduled_saves(run), run.config.checkpoint.keep + 1) + 1) * TOKEN_BYTES * run.arch.vocab_size
    )
    require_room(out, needed, fix)
    if is_local(cache) and not list_names(cache):
        shares_disk = is_local(out) and os.stat(nearest_folder(out)).st_dev == os.stat(nearest_folder(cache)).st_dev
        require_room(cache, preview_data(run).cache_bytes + (needed if shares_disk else 0), ROOM_FIX)
    free, most = free_bytes(out), arms * max_output_bytes(run)
    if free is not None and free < most:
        warn(f"Checkpoints may come to take {format_size(most)}, and {out} has {format_size(free)} free. {fix}")


def check_host_memory(run: PlannedRun, hosts: int, memory: int) -> None:
    """Refuses hosts that cannot hold their share of a checkpoint, which a save copies from the accelerators."""
    needed = BUFFER_FACTOR * _state_bytes(run) / hosts
    if needed > memory:
        raise InputError(
            f"Saving a checkpoint needs {format_size(needed)} of memory on each host, which has {format_size(memory)}.",
            "Give the job more memory (`memory` in a cluster file), or use more hosts.",
        )


def _state_bytes(run: PlannedRun) -> int:
    return 4 * state_size(run.config, run.arch)


def _scheduled_saves(run: PlannedRun) -> int:
    steps = last_step(run.config)
    return math.ceil(steps / (run.config.checkpoint.every_steps or steps))


def _output_bytes(run: PlannedRun, saves: int) -> int:
    config = run.config
    checkpoints = min(saves, config.checkpoint.keep + 1)  # the oldest is removed only once the newest is complete
    checkpoints = min(last_step(config), checkpoints + _milestones(config))
    final_model = parameter_count(run.arch) * (4 if config.out_dtype == "float32" else 2) + run.carried_bytes
    adapter = 4 * sum(param.size for param in state_table(config, run.arch).values()) if config.lora else 0
    return checkpoints * checkpoint_bytes(run) + final_model + adapter


def _milestones(config: TrainConfig) -> int:
    """Counts the checkpoints before the last that are never pruned."""
    steps, settings = last_step(config), config.checkpoint
    named = {stage.step_before_decay or steps for stage in plan_stages(config)} | set(settings.keep_steps)
    return (steps - 1) // (settings.keep_every_steps or steps) + sum(0 < step < steps for step in named)
