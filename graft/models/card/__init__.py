"""Model cards. A card's facts are stored in graft_card.json, and README.md shows them.

    card = new_card("expand", public_settings(config, [model]), [model], ["Added 1,000 tokens."], new_tokens=1000)
    finish_folder(out, [writer], files, model_config, card=card)

A card holds no date, path or secret, so the same job gives the same card anywhere.
"""

from graft.models.card.facts import CARD, CARD_RECORD, Card, Score
from graft.models.card.lineage import new_card, read_card
from graft.models.card.names import code, public_names, public_settings

__all__ = ["CARD", "CARD_RECORD", "Card", "Score", "code", "new_card", "public_names", "public_settings", "read_card"]
