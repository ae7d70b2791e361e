# The quickstart, with a search for the weight of its chat vector. It takes a few minutes longer.
# The sample text and task are tiny, and were written by a language model. For your own: graft init chat-search
stages:
  expanded:
    expand:
      model: HuggingFaceTB/SmolLM2-135M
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
      steps: 32
      optimizer: {learning_rate: 2e-4, warmup_steps: 4}
      checkpoint: {every_steps: 16, keep: 2}
  merged:
    search: # trained + weight * (Instruct - base)
      merge_method: task_arithmetic
      base_model: HuggingFaceTB/SmolLM2-135M
      models:
        - {model: "@trained", parameters: {weight: 1}}
        - {model: HuggingFaceTB/SmolLM2-135M-Instruct, parameters: {weight: {min: 0, max: 1.5, start: 1}}}
      tokenizer: {source: "@trained"}
      chat_template: auto
      search:
        text: {fi: bundled:sample/fi.valid.jsonl}
        tasks: {chat: bundled:sample/chat.task.jsonl} # text alone would choose a weight near 0
        metrics: {chat: answer_bits_per_byte} # with few items, accuracy is too coarse
        chat_template: true
        trials: 12
  scores:
    eval:
      models: [HuggingFaceTB/SmolLM2-135M, HuggingFaceTB/SmolLM2-135M-Instruct, "@expanded", "@trained", "@merged"]
      text: {fi: bundled:sample/fi.valid.jsonl, en: bundled:sample/en.valid.jsonl}
      prompt: [Name three colours.]
      max_new_tokens: 40
