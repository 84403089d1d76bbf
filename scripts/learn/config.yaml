# SmolLM2 on two cores. The script adds the problems, the prompts and each stage's own flags.
env:
  devices: cpu
  language: cpp
  group_size: 4
  batch_size: 16
  max_token_length: 360
  max_batches_offpolicy: 4
  partial_credit: false  # the trainer has no time for groups in which every answer fails
  steps_per_eval: 0
  eval_samples: 2
  build_workers: 2
  max_num_workers: 12
train:
  sequence_length: 1024
  learning_rate: 2.0e-3
  # On a CPU, vLLM pays dearly for each kind of layer that may have an adapter.
  lora_rank: 8
  vllm_args: --dtype bfloat16 --enforce-eager --enable-lora --max-lora-rank 8 --lora-target-modules down_proj
  trainer_args: --lora-target-modules down_proj
