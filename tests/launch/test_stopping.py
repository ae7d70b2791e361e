from unittest.mock import Mock

import pytest

from graft.core.errors import Interrupted
from graft.launch.failures import Failure, FailureKind, preemption
from graft.launch.policy import Retries
from graft.launch.workers.supervisor import Supervisor


@pytest.mark.parametrize(
    ("failure", "reported"), [(Failure(0, FailureKind.CRASHED, "lost the bucket."), True), (preemption(0), False)]
)
def test_a_save_that_fails_during_a_stop_is_reported(monkeypatch, capsys, failure, reported):
    supervisor = Supervisor(Mock(**{"layout.size.count": 1, "kill_workers.return_value": []}), Retries())
    monkeypatch.setattr(supervisor, "_attempt", lambda *_: {0: failure})
    supervisor.can_save = True
    assert supervisor.request_stop()
    with pytest.raises(Interrupted):
        supervisor.together(print)
    assert (f"may not have saved as it stopped. {failure}" in capsys.readouterr().err) == reported
