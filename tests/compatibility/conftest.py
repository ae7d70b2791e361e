import pytest

from tests.compatibility.release import Release

pytest.register_assert_rewrite("tests.compatibility.support")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"))
