"""Opening a text decoder."""

import pytest

from graft.core.errors import InputError
from graft.models.decoder import open_decoder
from graft.models.lookup import open_model
from tests.support.files import amend


def test_a_token_with_no_embedding_is_refused_by_name(tiny):
    amend(tiny / "added_tokens.json", **{"<new>": 384})
    with pytest.raises(InputError, match="first '<new>': the model has only 384 embeddings"):
        open_decoder(open_model(tiny))
