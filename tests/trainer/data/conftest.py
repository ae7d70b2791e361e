import pytest
from tokenizers import Tokenizer as BackendTokenizer
from upath import UPath

from graft.models.tokenizer.reader import Tokenizer
from tests.support.tiny import tokenizer_json


@pytest.fixture(params=["disk", "gcs"])
def folder(request, tmp_path):
    return UPath(tmp_path) if request.param == "disk" else request.getfixturevalue("gcs") / "data"


@pytest.fixture
def tokenizer():
    return Tokenizer(BackendTokenizer.from_str(tokenizer_json()), bos=1, eos=0, adds_bos=True, stop_ids=frozenset([0]))
