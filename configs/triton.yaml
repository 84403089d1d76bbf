# Train Qwen3-4B to write Triton kernels for KernelBench levels 1 to 3. See docs/training.md.
env:
  problems: "1,2,3"
  language: triton
  devices: auto # name the scoring GPUs, such as cuda:6,cuda:7, when the trainer shares the host
  group_size: 8
  max_token_length: 8192
  thinking_mode: true
  steps_per_eval: 50
openai:
  model_name: Qwen/Qwen3-4B
