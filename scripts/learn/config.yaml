# SmolLM2 on two cores, with the default reward. The script adds the problems, the prompts and each stage's own flags.
env:
  devices: cpu
  language: cpp
  group_size: 4
  batch_size: 16
  max_token_length: 256
  max_batches_offpolicy: 2
  steps_per_eval: 0
  eval_samples: 2
  build_workers: 1
  max_num_workers: 8
train:
  sequence_length: 512
  learning_rate: 5.0e-4
  # On a CPU, vLLM pays dearly for each kind of layer that may have an adapter.
  lora_rank: 8
  vllm_args: --dtype float32 --enforce-eager --enable-lora --max-lora-rank 8 --lora-target-modules down_proj
  trainer_args: --lora-target-modules down_proj
