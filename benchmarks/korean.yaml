# Korean for SmolLM2-135M, with and without new tokens: about an hour on two cores. korean.py lays out data/.
stages:
  expanded:
    expand:
      model: HuggingFaceTB/SmolLM2-135M
      corpus: [data/ko.train.jsonl.gz]
      add: 4000
      init_tokens: 114688
  with_tokens:
    train: &training
      model: "@expanded"
      data:
        - {path: data/ko.train.jsonl.gz, weight: 0.8}
        - {path: data/en.train.jsonl.gz, weight: 0.2}
      valid: &curve {ko: data/ko.curve.jsonl, en: data/en.curve.jsonl}
      evaluation: {every_steps: 64}
      sequence_length: 256
      batch_size: 4
      steps: 256
      optimizer: {learning_rate: 1.6e-4, warmup_steps: 8, schedule: wsd, decay_share: 0.7, final_rate_share: 0}
      checkpoint: {keep: 1}
  merged:
    merge: # a fifth of the way back, which undoes more of the forgetting than of the learning
      merge_method: linear
      models:
        - {model: "@with_tokens", parameters: {weight: 0.8}}
        - {model: "@expanded", parameters: {weight: 0.2}}
  without_tokens:
    train: {<<: *training, model: HuggingFaceTB/SmolLM2-135M}
  starts:
    eval: {models: [HuggingFaceTB/SmolLM2-135M, "@expanded"], text: *curve, sequence_length: 256}
  scores:
    eval:
      models: [HuggingFaceTB/SmolLM2-135M, "@expanded", "@with_tokens", "@merged", "@without_tokens"]
      text: {ko: data/ko.table.jsonl, en: data/en.table.jsonl}
