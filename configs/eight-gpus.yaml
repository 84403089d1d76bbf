# An 8B model on eight 80 GB GPUs: four sample, one trains and three score. See docs/training.md.
env:
  problems: generated/0-19999
  eval_problems: "1,2,3"
  eval_samples: 1
  language: triton
  group_size: 8
  batch_size: 32
  max_num_workers: 16
  max_batches_offpolicy: 4 # Atropos runs no more rollouts than fill this many batches
  max_token_length: 8192
  thinking_mode: true
  curriculum: true
  steps_per_eval: 50
openai:
  model_name: Qwen/Qwen3-8B
train:
  sampling_gpus: 4
  sequence_length: 10240
  lora_rank: 32
  trainer_args: --lora-target-modules q_proj k_proj v_proj o_proj gate_proj up_proj down_proj
