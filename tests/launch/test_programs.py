import pytest

from graft.core.errors import InputError
from graft.launch.clusters import programs


def test_a_login_is_waited_for_only_if_it_has_worked(monkeypatch):
    monkeypatch.setattr(programs, "_have_answered", set())
    signed_out = ["sh", "-c", "echo 'error: You must be logged in to the server (Unauthorized)' >&2; exit 1"]
    with pytest.raises(InputError, match="must be logged in"):
        programs.run_program(signed_out, "Log in.")
    programs.run_program(["sh", "-c", "true"], "")
    with pytest.raises(ConnectionError, match="must be logged in"):
        programs.run_program(signed_out, "Log in.")
