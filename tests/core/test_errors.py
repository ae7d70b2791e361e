import errno
import pickle

import pytest

from graft import cli
from graft.core.errors import InputError, InputErrors, JobError, Problems

TWO = InputErrors([InputError("A.", "Fix A."), InputError("B.", "Fix B.")])


def test_problems_are_gathered_once_each_and_flattened():
    with pytest.raises(InputErrors) as raised, Problems() as problems:
        problems.add("A.", "Fix A.")
        with problems.checking("stage"):
            raise TWO
        raise TWO
    assert [error.cause for error in raised.value.errors] == ["A.", "stage: A.", "stage: B.", "B."]


def test_one_problem_is_a_plain_error():
    with pytest.raises(InputError) as raised, Problems() as problems:
        problems.add("A.", "Fix A.")
    assert str(raised.value) == "A.\n  fix: Fix A."


def test_several_problems_can_be_quoted_as_one():
    assert str(TWO.joined()) == "A. B.\n  fix: Fix A. Fix B."


def test_a_bug_is_not_hidden_behind_input_errors():
    with pytest.raises(KeyError), Problems() as problems, problems.checking():
        problems.add("A.", "Fix A.")
        raise KeyError


@pytest.mark.parametrize("error", [TWO, JobError("C.", "Fix C.")])
def test_errors_cross_from_a_worker_whole(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy)) == (type(error), str(error))


@pytest.mark.parametrize(
    ("error", "code", "said"),
    [(TWO, 2, "Fix B."), (JobError("C.", "Fix C."), 3, "C."), (OSError(errno.ENOSPC, "No space"), 3, "disk is full")],
)
def test_each_error_has_its_exit_code(monkeypatch, capsys, error, code, said):
    def fail():
        raise error

    monkeypatch.setattr(cli, "build_app", fail)
    with pytest.raises(SystemExit) as ended:
        cli.main()
    assert ended.value.code == code and said in capsys.readouterr().err
