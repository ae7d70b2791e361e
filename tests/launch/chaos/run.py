"""One training job under seeded faults, which must end as a calm run of the same job does."""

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

TWENTY = [
    *[faults.killed_worker, faults.sigterm_to_worker] * 3,
    *[faults.frozen_worker, faults.kill_during_save, faults.lost_node, faults.killed_controller] * 2,
    *[faults.stalled_step, faults.kill_during_restart, faults.preempted_slice],
    *[faults.sigterm_to_driver, faults.killed_driver, faults.preempted_slice],
]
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


def chaos_run(folder, chosen, seed, limits, report=lambda strike: None):
    """Asserts that the job comes through, and returns the strikes."""
    steps = STEPS_PER_FAULT * len(chosen) + SPARE_STEPS
    model = tiny_model(folder / "model", num_hidden_layers=1)
    settings = train_settings(
        model, steps=steps, batch_size=2, accelerator="cpu", checkpoint={"every_steps": SAVE_EVERY}
    )
    config, calm, out = write_yaml(folder / "train.yaml", settings), folder / "calm", folder / "out"
    with pretend_tpu(folder / "lab") as tpu:
        graft("train", config, calm, "--hosts", 2)
        job = ChaosJob(tpu, config, out, tpu.cluster_file(limits=limits))
        try:
            job.start()
            strikes = _strike(job, chosen, random.Random(seed), report)
            assert job.command.wait(900) == 0, job.transcript.read_text(encoding="utf-8")[-6000:]
            until(lambda: not job.local_processes())
        finally:
            kill(job.local_processes())
        assert not tpu.resources and tpu.most == 1 and not tpu.lab.processes()
        assert len(tpu.asked) == 1 + chosen.count(faults.preempted_slice)
        restarts = graft_json("status", out)["restarts"]

    assert weight_bytes(out) == weight_bytes(calm)
    assert [line["step"] for line in metrics(out)] == list(range(1, steps + 1)) and losses(out) == losses(calm)
    felt = [strike for strike in strikes if strike.sign]
    assert restarts >= len(felt)
    for strike in felt:
        _check_log(strike, job.log())
    return strikes


def _strike(job, chosen, chance, report):
    strikes = []
    for number, fault in enumerate(_shuffled(chosen, chance)):
        host, due = chance.randrange(2), STEPS_PER_FAULT * number + chance.randint(5, 9)
        job.until(lambda due=due: job.step >= due)
        workers, began = [job.worker(0), job.worker(1)], time.time()
        sign = fault(job, host)
        strikes.append(strike := Strike(fault.__name__, host, began, sign))
        if sign:
            job.until(lambda workers=workers: all(map(gone, workers)))
            strike.step = job.step
            job.until(lambda strike=strike: job.step > strike.step)
            strike.training = time.time()
        report(strike)
    return strikes


def _shuffled(chosen, chance):
    """Training does not wait for a controller, so each killed one is followed by a fault that stops it."""
    order = [fault for fault in chosen if fault is not faults.killed_controller]
    chance.shuffle(order)
    for place in sorted(chance.sample(range(len(order)), len(chosen) - len(order)), reverse=True):
        order.insert(place, faults.killed_controller)
    return order


def _check_log(strike, log):
    """The fault is named, and the job goes on from a recent checkpoint: after SIGTERM, from the very last step."""
    lines = [line for line in log if strike.at < line.time < strike.training]
    named = [line.time for line in lines if re.search(strike.sign, line.text)]
    loaded = [line.time for line in lines if line.text.startswith("Compiling")]
    assert named and loaded, "\n".join(map(str, [strike, *lines]))
    strike.noticed, strike.replaced = named[0], loaded[-1]
    resumed = [0, *(int(found[1]) for line in lines if (found := re.match(r"Resuming after step (\d+)", line.text)))]
    assert strike.step - resumed[-1] <= (0 if strike.fault.startswith("sigterm") else 2 * SAVE_EVERY), strike
