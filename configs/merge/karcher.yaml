# The Karcher mean of a folder of fine-tuned models, however many, on one host or several.
#   graft merge karcher.yaml runs/karcher --dry-run
#   graft merge karcher.yaml gs://my-bucket/karcher --cluster ssh.yaml
# Memory does not grow with the number of models. More hosts split the work, and write the same bytes.
merge_method: karcher
models:
  - models/*        # each folder or .safetensors file in it; gs://my-bucket/models/* works too
  # - org/name      # and any others, from the Hub
tokenizer:
  source: union     # fine-tunes often give the same unused id to different tokens
chat_template: auto
on_bad_donor: skip  # leave a damaged model out of that tensor, and report it
dtype: bfloat16
