# What an editor shows for a key, by the class that declares it. The pages in docs/ say more.
TrainConfig:
  model: The model to start from. A folder, a Hub id, a bucket URL or a training checkpoint.
  data: The text to train on. Each entry is a file, a glob, or {path, weight, text_field}.
  valid: Held-out text, as name to file. It is scored in bits per byte.
  sequence_length: Tokens in a row.
  batch_size: Rows in a step, over all hosts.
  stages: Parts of the model to train in turn, each with a budget. Give this, or steps, or tokens.
  restart: Whether to go on from the optimizer state that the model brings.
  seed: Fixes the order of the rows.
  skip_steps: Steps, or spans [first, last], whose rows are passed over.
  max_bad_steps: This many non-finite steps in a row stop the run.
  precision: With auto, bfloat16 where the device has it. Master weights are always float32.
  accelerator: With tpu or gpu, finding anything else is an error.
  mesh: Devices along each axis. graft chooses those that are left out.
  remat: How much to recompute in the backward pass, to save memory.
  gradient_accumulation: Passes in a step. graft chooses if it is left out.
  token_cache: Where tokenized text is kept, to share it between runs. OUT/tokens by default.
  out_dtype: The type of the final model. The source's by default.
Budget:
  steps: How many steps to train.
  tokens: How many tokens to train on, rounded up to whole steps.
Source:
  path: A file or a glob of .jsonl, .parquet or .txt, on a disk, in a bucket or at hf://datasets/.
  weight: Its share of the tokens, relative to the other weights.
  text_field: The JSONL key or Parquet column that holds the text.
StageConfig:
  train: The parts that learn in this stage. The rest stay as they are.
  learning_rate: This stage's peak. The optimizer's by default.
OptimizerConfig:
  learning_rate: The peak.
  warmup_steps: 1% of the steps by default.
  schedule: wsd holds the peak, then falls over the last decay_share of the steps.
  final_rate_share: The last step's rate, as a share of the peak.
  clip_norm: The limit on the gradient's norm. null turns clipping off.
  z_loss: The weight of (log Z)² in the objective.
CheckpointConfig:
  keep: How many of the newest checkpoints stay.
EvaluationConfig:
  every_steps: How often valid is scored. It always is at the end.
  max_bytes: How much of each held-out text is scored, such as 2MB.
LoggingConfig:
  wandb_project: Also log to this Weights & Biases project.

ExpandConfig:
  model: The base. A folder, a Hub id or a bucket URL.
VocabularyKeys:
  corpus: The text to learn tokens from. Each entry is a file, a glob, or {path, weight, text_field}.
  add: How many tokens to learn, or auto.
  keep: Learn only tokens in which this regular expression is found.
  script: Learn only tokens of these Unicode scripts, such as Hangul.
  sample: The share of the corpus to read.
  words: A file of words, one on each line, that each become a token.
  special: Special tokens to add.
  prune: Drop the old tokens that neither the corpus nor replay uses.
  replay: Text whose tokens prune spares.
  transplant: Take the donor's tokenizer whole.
  valid: Held-out text, measured before and after.
InitKeys:
  init: How the new rows start. By default, the best that can run.
  init_tokens: How many tokens of text calibrated or distill runs the model on.
  donor: The model that omp or transplant reads.
  untie: Give a tied model a head of its own.
EvalConfig:
  models: The models to score.
  text: Name to file, or one file.
  prompt: Prompts for each model to answer.
ExportConfig:
  dtype: For GGUF, f16, bf16, q8_0 or f32. The source's by default.
  optimizer: Keep a training checkpoint's optimizer state, in the format hf.
  hub: A private repository to upload to, as org/name.

Module:
  models: The inputs. Each is path[@revision][+adapter], a pattern such as models/*, or {model, parameters}.
  slices: Ranges of layers, stacked in order. Give this or models.
  parameters: The method's parameters. Each is a value, a gradient over the layers, or a list of {filter, value}.
Recipe:
  merge_method: Such as linear, slerp, karcher, task_arithmetic, ties, dare_ties, della or passthrough.
  base_model: The model that the others were tuned from.
  dtype: The type that the inputs are rounded to.
  out_dtype: The output's type.
  tokenizer: Matches the embeddings' rows by their tokens.
  tokenizer_source: base, union or a model.
  chat_template: auto, alpaca, chatml, exaone, llama3, mistral, or Jinja text.
  name: In a file of several merges, what later ones call this one.
TokenizerConfig:
  source: base, union or a model.
MergeConfig:
  on_bad_donor: skip leaves a damaged donor out of that tensor, and reports it.
  allow_token_clash: Merge rows whose ids mean different tokens.
  allow_mixed_architectures: Accept different model types whose tensors match.
  truncate_embeddings: Cut embeddings to the fewest rows, with no regard to tokens.
  unshared_tensors: What to do with a tensor that some inputs lack.
  max_shard_size: The largest output file, such as 5GB.
  check: A text on which to score the result against the first model.
  memory: The limit for each host, such as 2GiB. It changes no value.
  threads: For each host. All cores by default.

Backend:
  controller: local, or ssh://host for a small machine that stays on.
  carry_inputs: Copy local inputs into OUT. By default, when that is in a bucket.
Policy:
  retries: How many restarts in a row are allowed.
  limits: How long to wait before a host is taken for frozen, stalled or lost.
OverSsh:
  ssh_key: The file of the private key.
  ssh_options: Settings as in ssh_config, such as ProxyJump.
  python: A Python on the hosts that has graft. Nothing is then installed.
  setup: Shell commands for every host, run before Ray starts.
SshCluster:
  hosts: Each is [user@]host[:port]. The first is Ray's head.
TpuSettings:
  zones: Tried in turn. The bucket must be in their region.
  accelerator: The slice, such as v4-32 or v5e-16.
  spot: Spot, or else on-demand. A slice outside your grant is billed.
  minutes_per_zone: The wait in one zone's queue before the next is tried.
  allow_other_regions: Accept a bucket in another region.
RayJobs:
  address: The Jobs API, such as http://127.0.0.1:8265.
  nodes: How many nodes to wait for.
SlurmSettings:
  time: The limit of each run, as Slurm writes it. A longer job takes several.
  save_seconds: How long before the limit the job is told to save.
  options: Other long options of sbatch.
  setup: Shell lines that the script runs first.
KubernetesSettings:
  tpu: One slice on GKE. It decides the hosts.
  memory: Of each worker pod, such as 256GiB.
  save_seconds: How long an evicted worker may take to save.
  volumes: Path to claim.
