"""Runs `serve` and the real Atropos API against a loopback server that answers with a folder of solutions.

The first group also gets a kernel that hangs, and the second one that faults. Run it from a checkout, on a GPU.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from solutions import read_solutions

from kernelbench_env.inference.tokenizer import byte_tokenizer
from kernelbench_env.problems import DEFAULT_DATASET

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.atropos import AtroposApi
from tests.support.commands import flags, records
from tests.support.inference import fake_vllm

GROUP_SIZE = 4
BROKEN = """import torch, triton, triton.language as tl

@triton.jit
def broken(cell):
    {body}

class ModelNew(torch.nn.Module):
    def __init__(self, *arguments):
        super().__init__()

    def forward(self, x, *rest):
        cell = torch.zeros(1, device=x.device)
        broken[(1,)](cell)
        return cell
"""
HANGS = BROKEN.format(body="while tl.load(cell, volatile=True) == 0:\n        tl.store(cell, 0.0)")
FAULTS = BROKEN.format(body="tl.store(cell + (1 << 44), 1.0)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dataset", default=DEFAULT_DATASET)
    arguments, settings = parser.parse_known_args()
    solutions = read_solutions(arguments.folder, arguments.dataset)
    problems = {each.problem.id for each in solutions}
    saboteurs = [HANGS, FAULTS]

    def answers(prompt: str) -> list[str]:
        real = [each.code for each in solutions if each.problem.source.strip() in prompt]
        codes = ([saboteurs.pop(0)] if real and saboteurs else []) + real
        return [f"```python\n{code}\n```" for code in itertools.islice(itertools.cycle(codes), GROUP_SIZE)]

    with (
        tempfile.TemporaryDirectory() as run_dir,
        AtroposApi() as api,
        fake_vllm(byte_tokenizer(), answers) as server,
    ):
        api.register(batch_size=GROUP_SIZE, max_token_len=100_000)
        settings += flags("openai", base_url=server.url) + flags(
            problems=",".join(sorted(problems)),
            dataset=arguments.dataset,
            eval_fraction=0,
            steps_per_eval=0,
            group_size=GROUP_SIZE,
            max_token_length=60_000,
            max_num_workers=3,
            ensure_scores_are_not_same=False,
            tokenizer_name="bytes",
            rollout_server_url=api.url,
            run_dir=run_dir,
        )
        with subprocess.Popen([sys.executable, "-m", "kernelbench_env", "serve", *settings]) as serve:
            try:
                started, batches = time.monotonic(), 0
                while problems:
                    [group] = api.next_batch(lambda: serve.poll() is None)
                    prompt = byte_tokenizer().decode(group["tokens"][0])
                    problem = next(each.problem.id for each in solutions if each.problem.source.strip() in prompt)
                    problems.discard(problem)
                    batches += 1
                    rewards = [round(score, 3) for score in group["scores"]]
                    print(f"{time.monotonic() - started:5.1f} s: a batch for {problem}, rewards {rewards}", flush=True)
            finally:
                serve.terminate()
        verdicts = [(s["problem"], s["verdict"]) for s in records(Path(run_dir, "samples.jsonl"))]
    for problem, verdict in verdicts:
        print(f"{problem:6} {verdict['status']:14} {' '.join(verdict['feedback'].split())[:100]}")
    print(f"{batches} batches;", dict(Counter(verdict["status"] for _, verdict in verdicts)))


if __name__ == "__main__":
    main()
