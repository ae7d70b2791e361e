# A run that graft 0.1.0 began goes on with this edition.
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
        - {path: bundled:sample/en.train.jsonl, weight: 0.25}
      sequence_length: 256
      batch_size: 2
      steps: 40
      optimizer: {learning_rate: 5e-4, warmup_steps: 4}
      checkpoint: {every_steps: 20, keep: 2}
  merged:
    merge:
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
