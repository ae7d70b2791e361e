# Teaches the mixture of experts Qwen3-30B-A3B a language on eight H100s. It goes from a corpus to a GGUF file.
#   graft plan qwen3-30b-a3b-gpu.yaml --on h100-8
#   graft run qwen3-30b-a3b-gpu.yaml --dry-run
# That uses this machine's GPUs. For a cluster add --cluster FILE, from `graft init slurm`, `ssh` or `kubernetes-gpu`.
# The example is Korean. For another language, change the files and `script`.
# The token budgets and learning rates are a starting point. They have not been tested in a run of this size.
stages:
  expanded:
    expand:
      model: &base Qwen/Qwen3-30B-A3B-Base
      corpus: &text data/ko.train*.jsonl.gz
      sample: 0.02 # the share of the corpus to learn tokens from; about a gigabyte is enough
      script: Hangul # no tokens for the English, numbers and markup in the corpus
      add: 8000
      valid: data/ko.valid.jsonl.gz
  trained:
    train:
      model: "@expanded"
      data:
        - {path: *text, weight: 0.75}
        - {path: data/en.train*.jsonl.gz, weight: 0.25} # replay data, so that the model does not forget English
      valid: &held_out {ko: data/ko.valid.jsonl.gz, en: data/en.valid.jsonl.gz}
      accelerator: gpu
      sequence_length: 4096
      batch_size: 256
      stages:
        - {train: new_rows, tokens: 2e8, learning_rate: 1e-3} # only the new tokens' embeddings
        - {train: everything, tokens: 2e10}
      optimizer: {name: adafactor, learning_rate: 5e-5, schedule: wsd, z_loss: 1e-4} # AdamW's state needs 16 GPUs
      checkpoint: {every_minutes: 20, keep: 3}
      evaluation: {every_steps: 500}
  scores:
    eval:
      models: [*base, "@expanded", "@trained"]
      text: *held_out
      sequence_length: 4096
  qwen3-moe-korean: # the GGUF file is named after this stage
    export: {model: "@trained", format: gguf, dtype: q8_0}
