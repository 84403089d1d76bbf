# Four turns of refinement on Triton kernels, with a curriculum. See docs/training.md.
env:
  problems: "1,2"
  language: triton
  devices: auto # name the scoring GPUs, such as cuda:6,cuda:7, when the trainer shares the host
  group_size: 8
  max_turns: 4
  turn_discount: 0.4
  curriculum: true
  max_token_length: 8192
  max_batches_offpolicy: 8 # a rollout brings four groups at once
  thinking_mode: true
  steps_per_eval: 50
openai:
  model_name: Qwen/Qwen3-4B
