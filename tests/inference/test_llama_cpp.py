"""A rollout against a server that this project did not write. Opt in by naming the program and a model:

LLAMA_SERVER=/path/to/llama-server LLAMA_GGUF=/path/to/SmolLM2-135M-Instruct-f32.gguf scripts/test -k llama_cpp
"""

import os
import socket
import subprocess
import time
import urllib.request

import pytest

from tests.support.commands import flags, records

pytestmark = pytest.mark.skipif(
    not (os.getenv("LLAMA_SERVER") and os.getenv("LLAMA_GGUF")), reason="set LLAMA_SERVER and LLAMA_GGUF to opt in"
)


@pytest.fixture
def llama_url():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", "8192", "--parallel", "2", "--threads", "1"]
    with subprocess.Popen([os.environ["LLAMA_SERVER"], "--model", os.environ["LLAMA_GGUF"], *options]) as process:
        try:
            while True:
                assert process.poll() is None
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.mark.usefixtures("one_thread")
def test_tokens_and_logprobs_agree_with_the_model(command, llama_url, run_dir):
    import torch
    from transformers import AutoModelForCausalLM

    from tests.support.real_model import SMALL_MODEL

    small = {"tokenizer_name": SMALL_MODEL, "group_size": 2, "max_token_length": 24}
    status, _, err = command("process", None, *flags("openai", base_url=llama_url), **small)
    assert status == 0, err
    assert "through its completions API" in err

    [group] = records(run_dir / "groups.jsonl")
    model = AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    for tokens, mask, reported in zip(group["tokens"], group["masks"], group["inference_logprobs"], strict=True):
        start = mask.count(-100)
        with torch.no_grad():
            logits = model(torch.tensor([tokens]), logits_to_keep=len(tokens) - start + 1).logits[0, :-1]
        computed = logits.log_softmax(-1).gather(1, torch.tensor(tokens[start:])[:, None])[:, 0]
        ratio = (computed - torch.tensor(reported[start:])).exp().mean().item()
        print(f"importance ratio {ratio:.4f}")
        assert ratio == pytest.approx(1, abs=0.05)  # llama.cpp keeps its attention cache in half precision
