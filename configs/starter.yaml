# A first curriculum: the small bundled problems, in CUDA on a GPU and in C++ without one.
env:
  problems: starter
  eval_fraction: 0.2
  group_size: 8
  max_token_length: 8192
  thinking_mode: false
  steps_per_eval: 25
openai:
  model_name: Qwen/Qwen3-4B
