"""Takes the place of vLLM's server: a real model and real LoRA adapters, no vLLM."""

import argparse
import os
import signal

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.inference import LoopbackServer
from tests.support.real_model import generating


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--port", type=int)
    parser.add_argument("--max-model-len", type=int)
    parser.add_argument("--enable-lora", action="store_true")
    args, _ = parser.parse_known_args()
    assert args.enable_lora and os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "1"
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def generate(*request):
        model = AutoModelForCausalLM.from_pretrained(args.model)
        if adapter := server.adapters.get(server.answering):
            model = PeftModel.from_pretrained(model, adapter)
        return generating(model, tokenizer)(*request)

    server = LoopbackServer(tokenizer, generate, model=args.model, context=args.max_model_len, port=args.port)
    with server:
        signal.pause()


if __name__ == "__main__":
    main()
