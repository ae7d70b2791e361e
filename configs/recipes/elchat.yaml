# Teaches a chat model Finnish directly, for one that has no base. It follows ElChat (arXiv 2412.11704).
# Only the new tokens and the outer layers train, so the chat template's tokens keep their embeddings.
# The sample text is tiny, and was written by a language model. For your own model and text: graft init elchat
stages:
  expanded:
    expand:
      model: &chat HuggingFaceTB/SmolLM2-135M-Instruct
      corpus: [bundled:sample/fi.train.jsonl]
      add: 1000
  trained:
    train:
      model: "@expanded"
      data:
        - {path: bundled:sample/fi.train.jsonl, weight: 0.75}
        - {path: bundled:sample/en.train.jsonl, weight: 0.25} # replay data, so that the model does not forget English
      sequence_length: 256
      batch_size: 2
      stages:
        - {train: [new_rows, layers], layers: [[0, 1], [-2, -1]], steps: 32}
      optimizer: {learning_rate: 5e-4, warmup_steps: 4}
  merged:
    merge: # moves the trained layers part of the way back
      merge_method: slerp
      base_model: "@trained"
      models: [{model: "@trained"}, {model: *chat}]
      parameters: {t: 0.4}
      tokenizer: {source: "@trained"}
  scores:
    eval:
      models: [*chat, "@expanded", "@merged"]
      text: {fi: bundled:sample/fi.valid.jsonl, en: bundled:sample/en.valid.jsonl}
      prompt: ["What is the capital of France?"]
      max_new_tokens: 40
