# Trains a model on your text, mixed with English so that the model does not forget it.
model: runs/expanded # from graft expand; or any folder, Hub id or bucket URL
data: # each weight is that source's share of the tokens
  - {path: data/ko.train*.jsonl.gz, weight: 0.75}
  - {path: data/en.train*.jsonl.gz, weight: 0.25}
valid: {ko: data/ko.valid.jsonl.gz, en: data/en.valid.jsonl.gz}
sequence_length: 256
batch_size: 8 # sequences per step, across all hosts
steps: 100
optimizer: {learning_rate: 3e-4, warmup_steps: 10}
checkpoint: {every_steps: 20, keep: 3}
