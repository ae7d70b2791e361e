# A spot slice from a TPU Research Cloud grant. Keys: docs/tpu.md.
#   graft run recipe.yaml -o gs://my-bucket/run --cluster tpu.yaml
backend: tpu
project: my-project
zones: [us-central2-b]  # tried in order; the bucket must be in their region
accelerator: v4-32
spot: true  # false asks for an on-demand slice
controller: local  # or ssh://host: a small machine that stays on
