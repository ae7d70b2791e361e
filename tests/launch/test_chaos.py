"""A sample of the faults, in one job. `benchmarks/recovery.py` makes the same run with a hundred."""

from tests.launch.chaos import faults
from tests.launch.chaos.run import HUNDRED, chaos_run
from tests.support.exhaustive import EXHAUSTIVE

# test_hosts.py freezes, stalls and signals workers, and test_tpu_job.py preempts a slice.
SAMPLE = [
    faults.kill_during_save,
    faults.lost_node,
    faults.killed_controller,
    faults.api_errors,
    faults.changed_host_key,
    faults.brief_repair,
]


def test_a_job_under_faults_ends_with_the_weights_of_a_calm_run(tmp_path):
    chaos_run(tmp_path, list(HUNDRED) if EXHAUSTIVE else SAMPLE, seed=0)
