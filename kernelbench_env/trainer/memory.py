"""Whether the trainer fits its GPU, from the model's configuration alone."""

from argparse import Namespace
from typing import Any

from kernelbench_env.errors import HostError, InputError

CHUNK_TOKENS = 512
_CONTEXT_BYTES = 1 << 30  # CUDA's own, and its libraries' workspaces


def require_room(options: Namespace, completion_tokens: int, free_bytes: float) -> None:
    """Downloads no weights."""
    import peft
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model_name))
            model = peft.get_peft_model(model, lora_config(options))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot train {options.model_name}: {error}") from None
    parts = estimate(model, options.seq_len, min(completion_tokens, options.seq_len))
    if (needed := sum(parts.values()) + _CONTEXT_BYTES) > free_bytes:
        shares = ", ".join(f"{size / 2**30:.1f} for {name}" for name, size in parts.items())
        raise HostError(
            f"Training {options.model_name} needs about {needed / 2**30:.1f} GiB ({shares}), and the trainer has "
            f"{free_bytes / 2**30:.1f} GiB. Lower --train.sequence_length or --env.max_token_length, choose a smaller "
            "model, or give the trainer a larger GPU, or one that it does not share with vLLM."
        )


def estimate(model: Any, tokens: int, completion_tokens: int) -> dict[str, int]:
    """Bytes, for one longest sample in bfloat16, with checkpointed layers."""
    config = model.config.get_text_config()
    hidden = config.hidden_size
    # The backward pass holds every layer's input, and all that one layer computes again from it.
    inputs = 2 * tokens * hidden * (config.num_hidden_layers + 4)
    layer = 2 * tokens * (20 * hidden + 5 * getattr(config, "intermediate_size", 4 * hidden))
    logits = config.vocab_size * (2 * 2 * completion_tokens + 3 * 4 * min(CHUNK_TOKENS, completion_tokens))
    # An adapter's weights are float32, each with a gradient and AdamW's two moments.
    weights = sum(weight.numel() * (16 if weight.requires_grad else 2) for weight in model.parameters())
    return {"weights": weights, "activations": inputs + layer, "logits": logits}


def lora_config(options: Namespace) -> Any:
    """Without dropout, which would make the trainer's logprobs differ from the sampler's."""
    from peft import LoraConfig

    return LoraConfig(
        task_type="CAUSAL_LM",
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        target_modules=options.lora_target_modules,
    )
