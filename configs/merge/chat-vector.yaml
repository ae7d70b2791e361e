# Gives a model that you trained the chat skills of its base's Instruct model.
# It computes trained + (Instruct - base), and runs as it is after `graft run quickstart`.
merge_method: task_arithmetic
base_model: HuggingFaceTB/SmolLM2-135M
models:
  - model: runs/quickstart/trained/model
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
parameters:
  weight: 1
tokenizer:
  source: runs/quickstart/trained/model  # keeps the new tokens and their trained embeddings
chat_template: auto                      # the Instruct model's, with its stop token
out_dtype: bfloat16
