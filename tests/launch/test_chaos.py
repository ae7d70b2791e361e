"""Each main kind of fault once, in one job. `benchmarks/recovery.py` makes the same run with a hundred."""

from tests.launch.chaos import faults
from tests.launch.chaos.run import chaos_run

FAULTS = [
    faults.frozen_worker,
    faults.stalled_step,
    faults.sigterm_to_worker,
    faults.kill_during_save,
    faults.lost_node,
    faults.killed_controller,
    faults.api_errors,
    faults.changed_host_key,
    faults.brief_repair,
]


def test_a_job_under_faults_ends_with_the_weights_of_a_calm_run(tmp_path):
    chaos_run(tmp_path, FAULTS, seed=0)
