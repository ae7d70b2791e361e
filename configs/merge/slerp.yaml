# Interpolates from a base model towards its Instruct model, further in the later layers. It runs as it is.
merge_method: slerp
base_model: HuggingFaceTB/SmolLM2-135M
models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
parameters:
  t:
    - {filter: self_attn, value: [0.5, 1]}
    - {filter: mlp, value: [0.3, 0.7, 1]}
    - {value: 0.8}
chat_template: auto
dtype: bfloat16
