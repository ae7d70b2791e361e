import pytest

from graft.core.errors import InputError
from graft.core.records import RecordFormat
from graft.core.storage import locate, read_json, write_json

COUNTER = RecordFormat(
    "counter",
    version=3,
    migrations={1: lambda record: {"count": record["n"]}, 2: lambda record: {"counts": [record["count"]]}},
)


@pytest.fixture
def path(tmp_path):
    return locate(tmp_path / "counter.json")


@pytest.mark.parametrize("stored", [{"format": 1, "n": 7}, {"format": 2, "count": 7}, {"format": 3, "counts": [7]}])
def test_every_version_is_read_as_the_current_one_and_the_file_stays(path, stored):
    write_json(path, stored)
    assert COUNTER.read(path) == {"format": 3, "counts": [7]}
    assert read_json(path) == stored


def test_a_missing_record_is_empty_and_a_written_one_states_its_version(path):
    assert COUNTER.read(path) == {}
    COUNTER.write(path, {"counts": [], "format": 1})
    assert list(read_json(path).items()) == [("format", 3), ("counts", [])]


@pytest.mark.parametrize(
    ("version", "message"),
    [(4, "Upgrade graft"), (None, "damaged"), (0, "damaged"), ("1", "damaged"), (True, "damaged")],
)
def test_an_unknown_version_is_refused(path, version, message):
    write_json(path, {"format": version})
    with pytest.raises(InputError, match=rf"(?s)counter\.json.*{message}"):
        COUNTER.read(path)


def test_a_new_version_needs_its_migration():
    with pytest.raises(ValueError, match="migration"):
        RecordFormat("counter", version=2)
