# The quickstart in Korean. A new script takes far more training, so the result does not beat the base model.
# The sample text is tiny, and was written by a language model.
stages:
  expanded:
    expand:
      model: HuggingFaceTB/SmolLM2-135M
      corpus: [bundled:sample/ko.train.jsonl]
      add: 1000
  trained:
    train:
      model: "@expanded"
      data:
        - {path: bundled:sample/ko.train.jsonl, weight: 0.75}
        - {path: bundled:sample/en.train.jsonl, weight: 0.25} # replay data, so that the model does not forget English
      sequence_length: 256
      batch_size: 2
      steps: 32
      optimizer: {learning_rate: 2e-4, warmup_steps: 4}
      checkpoint: {every_steps: 16, keep: 2}
  merged:
    merge: # trained + (Instruct - base)
      merge_method: task_arithmetic
      base_model: HuggingFaceTB/SmolLM2-135M
      models:
        - {model: "@trained", parameters: {weight: 1}}
        - {model: HuggingFaceTB/SmolLM2-135M-Instruct, parameters: {weight: 1}}
      tokenizer: {source: "@trained"}
      chat_template: auto
  scores:
    eval:
      models: [HuggingFaceTB/SmolLM2-135M, "@expanded", "@trained", "@merged"]
      text: {ko: bundled:sample/ko.valid.jsonl, en: bundled:sample/en.valid.jsonl}
      prompt: [Name three colours.]
      max_new_tokens: 40
