# Scores bundled example answers, with no server or account. Given --openai.base_url, it asks that model instead.
env:
  problems: starter
  replay: examples
  total_steps: 2
  group_size: 4
  max_token_length: 8192
  thinking_mode: false
