"""One training job under seeded faults, which must end as a calm run of the same job does."""

import os
import random
import re
import time
from dataclasses import dataclass

from tests.launch.chaos import faults
from tests.launch.chaos.job import SAVE_EVERY, ChaosJob
from tests.launch.pretend_tpu import pretend_tpu
from tests.launch.processes import gone, kill, until
from tests.support.command import graft, graft_json
from tests.support.tiny import tiny_model, write_yaml
from tests.support.training import losses, metrics, train_settings, weight_bytes

HUNDRED = {
    faults.killed_worker: 7,
    faults.sigterm_to_worker: 8,
    faults.kill_during_save: 4,
    faults.frozen_worker: 2,
    faults.kill_during_restart: 3,
    faults.stalled_step: 2,
    faults.lost_node: 2,
    faults.sigterm_to_driver: 1,
    faults.killed_driver: 2,
    faults.preempted_slice: 3,
    faults.orphaned_slice: 2,
    faults.endless_repair: 1,
    faults.killed_controller: 7,
    faults.api_errors: 16,
    faults.changed_host_key: 10,
    faults.brief_repair: 10,
    faults.request_fails_to_start: 4,
    faults.expired_request: 4,
    faults.no_capacity: 3,
    faults.quota_in_use: 2,
    faults.lost_reply: 5,
    faults.host_without_chips: 2,
}
LIMITS = {"frozen_seconds": 8, "step_seconds": 10, "node_seconds": 5, "unreachable_seconds": 20}
ZONES = [f"us-central2-{letter}" for letter in "abcdef"]  # so that there is one to ask while others pause
STEPS_PER_FAULT = 10
SPARE_STEPS = 30  # for faults that come late on a loaded machine


@dataclass
class Strike:
    """Times are by this machine's clock, which the pretend hosts share."""

    fault: str
    host: int
    at: float
    sign: str | None  # in the log
    step: int | None = None  # the last before the restart
    noticed: float | None = None
    replaced: float | None = None  # new workers have loaded a checkpoint
    training: float | None = None  # they have compiled, and caught up


def chaos_run(folder, chosen, seed, report=lambda strike: None):
    """Asserts that the job comes through, and returns the strikes."""
    chance = random.Random(seed)
    rounds = _rounds(chosen, chance)
    steps = STEPS_PER_FAULT * len(rounds) + SPARE_STEPS
    model = tiny_model(folder / "model", num_hidden_layers=1)
    settings = train_settings(
        model, steps=steps, batch_size=2, accelerator="cpu", checkpoint={"every_steps": SAVE_EVERY}
    )
    config, calm, out = write_yaml(folder / "train.yaml", settings), folder / "calm", folder / "out"
    graft("train", config, calm, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"})  # the same mesh, without Ray
    with pretend_tpu(folder / "lab") as tpu:
        job = ChaosJob(tpu, config, out, tpu.cluster_file(limits=LIMITS, zones=ZONES, notify="exit 1"))
        try:
            job.start()
            strikes = _strike(job, rounds, chance, report)
            assert job.command.wait(900) == 0, job.transcript.read_text(encoding="utf-8")[-6000:]
            until(lambda: not job.local_processes())
        finally:
            kill(job.local_processes())
        assert not tpu.resources and tpu.most == 1 and not tpu.lab.processes()
        assert len(tpu.asked) == 1 + sum(fault in faults.LOSE_THE_SLICE + faults.COST_A_REQUEST for fault in chosen)
        assert not (tpu.faults or tpu.lost_replies or tpu.without_chips or any(tpu.fates.values()))  # all were met
        restarts = graft_json("status", out)["restarts"]

    assert weight_bytes(out) == weight_bytes(calm)
    assert [line["step"] for line in metrics(out)] == list(range(1, steps + 1)) and losses(out) == losses(calm)
    felt = [strike for strike in strikes if strike.sign]
    assert restarts >= len(felt)
    for strike in felt:
        _check_log(strike, job.log())
    return strikes


def _strike(job, rounds, chance, report):
    strikes = []
    for number, (*others, fault) in enumerate(rounds):
        host, due = chance.randrange(2), STEPS_PER_FAULT * number + chance.randint(5, 9)
        job.until(lambda due=due: job.step >= due)
        workers = [job.worker(0), job.worker(1)]
        for other in others:
            strikes.append(Strike(other.__name__, host, time.time(), other(job, host)))
            report(strikes[-1])
        strikes.append(strike := Strike(fault.__name__, host, time.time(), fault(job, host)))
        job.until(lambda workers=workers: all(map(gone, workers)))
        strike.step = job.step
        job.until(lambda strike=strike: job.step > strike.step)
        strike.training = time.time()
        report(strike)
    return strikes


def _rounds(chosen, chance):
    """Deals the faults into rounds. Each ends with one that stops training, and has no kind twice."""
    rounds = [[fault] for fault in chosen if fault not in faults.DO_NOT_STOP_TRAINING]
    chance.shuffle(rounds)
    for fault in faults.DO_NOT_STOP_TRAINING:
        fitting = rounds
        if fault in faults.MEET_THE_NEXT_SLICE:
            fitting = [each for each in rounds if each[-1] in faults.LOSE_THE_SLICE]
        elif fault is faults.killed_controller:
            fitting = [each for each in rounds if each[-1] is not faults.orphaned_slice]
        for each in chance.sample(fitting, chosen.count(fault)):
            each.insert(0, fault)
    return rounds


def _check_log(strike, log):
    """The fault is named, and the job goes on from a recent checkpoint: after SIGTERM, from the very last step."""
    lines = [line for line in log if strike.at < line.time < strike.training]
    named = [line.time for line in lines if re.search(strike.sign, line.text)]
    loaded = [line.time for line in lines if line.text.startswith("Compiling")]
    assert named and loaded, "\n".join(map(str, [strike, *lines]))
    strike.noticed, strike.replaced = named[0], loaded[-1]
    resumed = [0, *(int(found[1]) for line in lines if (found := re.match(r"Resuming after step (\d+)", line.text)))]
    assert strike.step - resumed[-1] <= (0 if strike.fault.startswith("sigterm") else 2 * SAVE_EVERY), strike
