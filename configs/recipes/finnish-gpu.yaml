# Teaches Mistral 7B Finnish on eight H100s, from a corpus to a GGUF file.
#   graft plan finnish-gpu.yaml --on h100-8
#   graft run finnish-gpu.yaml --dry-run
# That uses this machine's GPUs. For a cluster add --cluster FILE, from `graft init slurm`, `ssh` or `kubernetes-gpu`.
# The token budgets and learning rates are a starting point. They have not been tested in a run of this size.
stages:
  expanded:
    expand:
      model: &base mistralai/Mistral-7B-v0.3
      corpus: &text data/fi.train*.jsonl.gz
      sample: 0.02 # the share of the corpus to learn tokens from; about a gigabyte is enough
      keep: '^[a-zåäöšžA-ZÅÄÖŠŽ]+$' # no tokens for the numbers, markup and other alphabets in the corpus
      add: 15000
      valid: data/fi.valid.jsonl.gz
  trained:
    train:
      model: "@expanded"
      data:
        - {path: *text, weight: 0.75}
        - {path: data/en.train*.jsonl.gz, weight: 0.25} # replay data, so that the model does not forget English
      valid: &held_out {fi: data/fi.valid.jsonl.gz, en: data/en.valid.jsonl.gz}
      accelerator: gpu
      sequence_length: 4096
      batch_size: 256
      stages:
        - {train: new_rows, tokens: 2e8, learning_rate: 1e-3} # only the new tokens' embeddings
        - {train: everything, tokens: 2e10}
      optimizer: {learning_rate: 5e-5, schedule: wsd, z_loss: 1e-4}
      checkpoint: {every_minutes: 20, keep: 3}
      evaluation: {every_steps: 500}
  scores:
    eval:
      models: [*base, "@expanded", "@trained"]
      text: *held_out
      sequence_length: 4096
      prompt: [Suomen pääkaupunki on]
  mistral-finnish: # the GGUF file is named after this stage
    export: {model: "@trained", format: gguf, dtype: q8_0}
