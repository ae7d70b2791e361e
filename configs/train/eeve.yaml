# Trains in the seven stages of EEVE, for an expanded model with an untied head.
# The stages follow arXiv 2402.14714. The token budgets are not from the paper.
model: runs/expanded
data:
  - {path: data/ko.train*.jsonl.gz, weight: 0.75}
  - {path: data/en.train*.jsonl.gz, weight: 0.25}
valid: {ko: data/ko.valid.jsonl.gz, en: data/en.valid.jsonl.gz}
sequence_length: 4096
batch_size: 256
optimizer: {learning_rate: 4e-5}
stages:
  - {train: new_input_rows, tokens: 2e8, learning_rate: 1e-3}
  - {train: new_head_rows, tokens: 2e8, learning_rate: 1e-3}
  - {train: new_rows, tokens: 2e8, learning_rate: 5e-4}
  - {train: head, tokens: 2e8}
  - {train: [new_input_rows, head], tokens: 2e8}
  - {train: everything, tokens: 6e8}
  - {train: layers, tokens: 4e8}
