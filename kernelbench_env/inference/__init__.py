"""Where completions come from: inference servers, their dialects, replays, and the tokenizer."""
