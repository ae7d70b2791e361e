"""States a model card's facts in a GGUF file's metadata, under the standard keys where there are any."""

import json

from huggingface_hub.constants import HUGGINGFACE_CO_URL_HOME

from graft.core.storage import Json
from graft.models.card import Card


def card_keys(card: Card) -> Json:
    keys: Json = {
        "general.license": " AND ".join(card.licences),  # as SPDX joins them
        "general.license.name": card.licence_name,
        "general.license.link": card.licence_link,
        "general.languages": card.languages,
        **_repositories("base_model", card.base_models, HUGGINGFACE_CO_URL_HOME),
        **_repositories("dataset", card.datasets, f"{HUGGINGFACE_CO_URL_HOME}datasets/"),
    }
    if any(step.settings or step.notes for step in card.steps):  # else graft has only converted the model
        keys |= {"general.tags": card.tags, "graft.card": json.dumps(card.to_json())}
    return {key: value for key, value in keys.items() if value}


def _repositories(kind: str, ids: list[str], site: str) -> Json:
    keys: Json = {f"general.{kind}.count": len(ids)}
    for number, repository in enumerate(ids):
        organization, _, name = repository.rpartition("/")
        facts = {"name": name, "organization": organization, "repo_url": site + repository}
        keys |= {f"general.{kind}.{number}.{key}": value for key, value in facts.items()}
    return keys
