# Train Qwen3-4B to write Triton kernels for what language models run. See docs/problems.md.
# The held-out problems are of the same kinds as the others. Add `gradients: true` to train backward kernels too.
env:
  problems: generated/llm/0-9999
  eval_fraction: 0.01
  weights: loaded
  language: triton
  devices: auto # name the scoring GPUs, such as cuda:6,cuda:7, when the trainer shares the host
  group_size: 8
  max_token_length: 8192
  thinking_mode: true
  steps_per_eval: 50
openai:
  model_name: Qwen/Qwen3-4B
