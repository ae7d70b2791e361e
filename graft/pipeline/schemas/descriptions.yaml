# What an editor shows for a key, by the class that declares it. The pages in docs/ say more.
TrainConfig:
  model: The model to start from. A folder, a Hub id, a bucket URL or a training checkpoint.
  data: The text to train on. Each entry is a file, a glob, a folder, or {path, weight, format}.
  chat_template: The template for conversations, by name or as Jinja text. The model's own by default.
  valid_fraction: The share of each source's documents that is held out and scored.
  sweep: Maps dotted keys to lists of values. Each combination is trained, and the best on held-out text is kept.
  valid: Held-out texts, as a map from name to file. They are scored in bits per byte.
  tasks: Files of items with context, choices and answer, as a map from name to file. They are scored with valid.
  sequence_length: Tokens per sequence.
  rope: Changes to the model's RoPE that extend its context. The trained model keeps them.
  batch_size: Sequences per step, across all hosts.
  stages: Phases of training, each with the parts of the model to train and a budget. Give this, or steps, tokens or epochs.
  lora: Trains a LoRA adapter, and keeps the model's own weights frozen.
  restart: Whether to continue from the optimizer state that is stored with the model.
  seed: The random seed for the order of the sequences.
  skip_steps: Steps, or ranges [first, last], whose batches are skipped.
  max_bad_steps: The run stops after this many consecutive steps with NaN or infinite values.
  max_high_loss_steps: Stop after this many steps with a loss far above the usual. 2% of the steps by default, from 30 to 200.
  precision: The compute dtype. auto is bfloat16 if the device supports it. Master weights are always float32.
  accelerator: With tpu or gpu, the run is refused on any other kind of device.
  mesh: The number of devices along each mesh axis. graft chooses those that are left out.
  remat: How much to recompute in the backward pass (gradient checkpointing), to save memory.
  gradient_accumulation: Microbatches per step. graft chooses if it is left out.
  token_cache: The folder for tokenized text, which runs can share. OUT/tokens by default.
  out_dtype: The dtype of the final model. That of the source by default.
TrainLength:
  steps: How many steps to train.
  tokens: How many tokens to train on, such as 20B. It is rounded up to whole steps.
  epochs: How many times to go through the data.
DataSource:
  format: What a record is. lines takes each line of a text file, tokens takes input_ids, and chat takes conversations.
  special_tokens: Whether text that spells a special token, as rendered chat does, is that token.
  on_bad_record: Whether a malformed record stops the job, or is skipped and counted.
  max_bad_share: The largest share of the records that may be skipped as malformed.
  path: A file, a glob or a folder of .jsonl, .json, .csv, .tsv, .parquet, .arrow or .txt, on a disk, in a bucket or at hf://datasets/.
  weight: This source's share of the tokens, relative to the other weights.
  text_field: The key or column that holds the text. Dots lead into nested fields.
  min_document_tokens: Shorter documents are left out, so that long positions are trained.
MeshConfig:
  expert: Shards the experts of a mixture of experts.
  context: Shards each sequence.
StageConfig:
  train: The parts of the model to train in this stage. The rest are frozen.
  layers: Of the layers, train only these, as in [[0, 3], -1]. Each is a number or a range, and -1 is the last layer.
  learning_rate: This stage's peak learning rate. That of the optimizer by default.
  data: This stage's own sources. Those of the run by default.
OptimizerConfig:
  learning_rate: The peak learning rate.
  new_token_lr_scale: The embeddings of new tokens learn this many times as fast.
  warmup_steps: Steps of learning rate warmup. 1% of the steps by default.
  schedule: The learning rate schedule. wsd stays at the peak, then decays over the last decay_share of the steps.
  final_rate_share: The last step's learning rate, as a share of the peak.
  clip_norm: The largest gradient norm. null turns clipping off.
  z_loss: The weight of (log Z)² in the loss.
  balance_loss: The weight of the experts' load-balancing loss. The model's router_aux_loss_coef by default.
CheckpointConfig:
  keep: How many of the newest checkpoints to keep.
  keep_every_steps: Every multiple of this step is saved, and never pruned.
  keep_steps: These steps are saved, and never pruned.
BranchConfig:
  model: The checkpoint to go on from, such as "@trained:8000".
  cooldown: Takes this many more steps, in which the learning rate falls to zero.
  set: Changes to the checkpoint's train config, by their dotted keys.
AverageConfig:
  run: The training run, such as "@trained".
  last: How many of its newest checkpoints to average.
  weights: equal, or decay for the weights that stand in for a decay of the learning rate.
EvaluationConfig:
  every_steps: How often to score the valid texts. They are always scored at the end.
  max_bytes: How much of each held-out text to score, such as 2MB.
  num_fewshot: How many solved items come before each item of a task.
  limit: Score only this many items of each task.
LoraConfig:
  rank: The rank of each update.
  alpha: An update is scaled by alpha / rank. Twice the rank by default.
  target_modules: The projections to adapt, such as q_proj. By default, all in the layers but for routed experts.
  new_tokens: Whether to also train the embeddings that the latest expansion added.
LoggingConfig:
  wandb_project: Also log to this Weights & Biases project.

ExpandConfig:
  model: The base model. A folder, a Hub id or a bucket URL.
VocabularyKeys:
  corpus: The text to learn tokens from. Each entry is a file, a glob, or {path, weight, text_field}.
  add: How many tokens to learn, or auto.
  training_tokens: For `add` auto, how many tokens of the corpus will be trained on. A recipe works it out.
  keep: Learn only tokens that contain a match for this regular expression.
  script: Learn only tokens of these Unicode scripts, such as Hangul.
  sample: The share of the corpus to read.
  words: A file with one word on each line. Each word becomes a token.
  special: Special tokens to add.
  prune: Drop the old tokens that neither the corpus nor the replay text uses.
  replay: More text whose tokens prune keeps.
  transplant: Replace the tokenizer with that of the donor.
  valid: Held-out text, on which tokens per kilobyte are measured before and after.
InitKeys:
  init: How to initialize the new embeddings. By default, the best method that can run.
  init_tokens: How many tokens of text calibrated or distill runs the model on.
  donor: A model that already has the new tokens, for omp or transplant.
  untie: Untie the output head from the input embeddings.
DeviceSettings:
  memory: The most that the weights may take on each device. A larger model is sharded, or read a layer at a time.
ScoringSettings:
  num_fewshot: How many solved items come before each item of a task.
  chat_template: Put each item to the model as a user's message.
  limit: Score only this many items of each task.
EvalConfig:
  models: The models to score. Later ones are compared with the first.
  text: Held-out text, as a map from name to file, a list of files, or one file.
  tasks: Files of items with context, choices and answer, as a map from name to file, a list, or one file.
  per_item: Also give the log-probability of every choice.
  lm_eval: Tasks of lm-evaluation-harness, by name or as YAML files.
  lm_eval_folder: A folder of further lm-eval tasks.
  prompt: Prompts for each model to answer.
ExportConfig:
  dtype: For GGUF, f16, bf16, q8_0 or f32. That of the source by default.
  optimizer: Include a training checkpoint's optimizer state. Only for the format hf.
  hub: A private Hub repository to upload to, as org/name.

ModuleConfig:
  models: The input models. Each is path[@revision][+adapter], a glob such as models/*, or {model, parameters}.
  slices: Ranges of layers, stacked in order. Give this or models.
  parameters: The method's parameters. Each is a value, a gradient over the layers, or a list of {filter, value}.
MergekitConfig:
  merge_method: Such as linear, slerp, karcher, task_arithmetic, ties, dare_ties, della or passthrough.
  base_model: The model that the others were fine-tuned from.
  dtype: The dtype that the inputs are rounded to.
  out_dtype: The dtype of the output.
  tokenizer: Builds the output's tokenizer, and matches the inputs' embeddings by token.
  tokenizer_source: Whose tokenizer to take. base, union or a model.
  chat_template: auto, none, alpaca, chatml, exaone, llama3, mistral, or a Jinja template.
  name: In a file of several merges, the name by which the others refer to this one.
TokenizerConfig:
  source: Whose tokenizer to take. base, union or a model.
MergeConfig:
  on_bad_donor: With skip, an input whose tensor is damaged is left out of that tensor, and reported.
  allow_token_clash: Merge embeddings even where one id means different tokens.
  allow_mixed_architectures: Accept different model types whose tensors match.
  truncate_embeddings: Cut the embeddings to the smallest vocabulary size, without matching tokens.
  unshared_tensors: What to do with a tensor that some inputs lack.
  max_shard_size: The size of the largest output file, such as 5GB.
  check: Texts or tasks on which to compare the merged model with the first input. A far worse result exits with 1.
  memory: The memory limit per host, such as 2GiB. It does not change the result.
  threads: Threads per host. All cores by default.
SearchConfig:
  search: The goal of the search. Write each parameter to search as {min, max}, with any start and name.
SearchSettings:
  trials: How many merges to score.
  held_out: The share of each text and task that no trial sees. The winner is compared with its rivals on it.
  text_bytes: How much of the start of each text is used, such as 100kB.
  weights: The weight of a text or task in the loss, by its name. The default is 1.
  metrics: The metric of a task, by its name. The default is accuracy, or acc for lm-eval.
  population: The trials in each round of CMA-ES, which can run at once.
  ranges: The ranges by dotted key. graft moves here those that are written in place.

Backend:
  controller: Where the controller runs. local, or ssh://host for a small machine that stays on.
  carry_inputs: Copy local inputs into OUT. On by default if OUT is in a bucket.
  notify: A shell command that runs when the job ends, fails or waits too long.
Policy:
  retries: How many consecutive restarts are allowed.
  limits: How long to wait before a host counts as frozen, stalled or lost.
  deadline: A time with its zone, such as 2027-02-01T00:00Z. The job saves, exports and releases its hardware before it.
OverSsh:
  ssh_key: The private key's file.
  ssh_options: Settings as in ssh_config, such as ProxyJump.
  python: A Python interpreter on the hosts that already has graft. Nothing is then installed.
  setup: Shell commands that every host runs before Ray starts.
SshCluster:
  hosts: Each is [user@]host[:port]. The first is Ray's head node.
TpuSettings:
  zones: Zones to try, in order. The bucket must be in their region.
  accelerator: The TPU slices, such as v4-32, v5e-16 or 2xv6e-32. Give this with zones and spot, or a grant.
  grant: The lines of a grant, each {zone, type, chips, spot}. graft takes the best slices that are free within them.
  reservation: The name of a reservation to take the slices from.
  spot: true for spot, false for on-demand. It must be stated, as a slice outside your grant is billed.
  minutes_per_zone: How long to wait in one zone's queue before trying the next.
  allow_other_regions: Accept a bucket in another region.
GrantLine:
  type: A TPU generation, such as v4, v5e or v6e.
  chips: The most chips that graft may hold or ask for on this line.
GpuNodes:
  gpu: The kind of GPU, such as h100, so that a launch can plan for it.
RayJobs:
  address: The address of Ray's Jobs API, such as http://127.0.0.1:8265.
  nodes: How many nodes to wait for.
SlurmSettings:
  time: The time limit of each Slurm job, in Slurm's format. A longer job is requeued.
  save_seconds: How long before the time limit the job is told to save.
  options: Other long options of sbatch.
  setup: Shell lines that the batch script runs first.
KubernetesSettings:
  tpu: One TPU slice on GKE. It decides the number of hosts.
  memory: The memory of each worker pod, such as 256GiB.
  disk: The ephemeral storage of each worker pod.
  pod_patch: Merged into the workers' pod template, for annotations, sidecars or a fast network.
  save_seconds: How long an evicted worker may take to save.
  volumes: A map from mount path to PersistentVolumeClaim.
