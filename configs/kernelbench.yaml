# For `evaluate`: one answer to each of KernelBench's 250 problems, under upstream's rules. Not for training.
env:
  problems: "1,2,3"
  language: cuda
  protocol: kernelbench
  timed_calls: 18
  eval_fraction: 1
  eval_samples: 1
  eval_temperature: 0
  max_token_length: 8192
