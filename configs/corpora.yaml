# Train on generated problems and Dr. Kernel's, and keep KernelBench for the test. See docs/problems.md.
# Dr. Kernel's code is written by strangers. It runs confined: `doctor` lists the layers that this host offers.
env:
  problems: generated/0-19999,all
  dataset: hkust-nlp/drkernel-rl-data
  eval_problems: "1,2,3"
  eval_dataset: ScalingIntelligence/KernelBench
  eval_samples: 1
  language: triton
  devices: auto # name the scoring GPUs, such as cuda:6,cuda:7, when the trainer shares the host
  group_size: 8
  max_token_length: 8192
  thinking_mode: true
  steps_per_eval: 50
openai:
  model_name: Qwen/Qwen3-4B
