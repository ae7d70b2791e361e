"""Prints the causal language model types of the installed transformers."""

import json

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

print(json.dumps(list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)))
