# SmolLM2 on two cores. The script adds the problems, the prompts and each stage's own flags.
env:
  devices: cpu
  language: cpp
  group_size: 8
  batch_size: 16
  max_token_length: 440
  max_num_workers: 5
  max_batches_offpolicy: 1
  steps_per_eval: 0
  eval_samples: 2
  build_workers: 1
train:
  sequence_length: 1024
  learning_rate: 1.0e-3
  vllm_args: --dtype bfloat16 --enforce-eager
  trainer_args: --lora-target-modules q_proj v_proj o_proj down_proj
