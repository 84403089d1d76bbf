"""The manual's page, from a block of a transformers model to that model with a kernel in it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kernelbench_env import cli
from kernelbench_env.languages import BUNDLED
from tests.support.commands import flags
from tests.support.manual import blocks, commands

BEFORE = """
import copy, sys, torch, transformers
sys.modules["kernelbench_env"] = None
model = transformers.AutoModelForCausalLM.from_pretrained("llama").train()
original = copy.deepcopy(model)
"""
AFTER = """
assert list(model.state_dict()) == list(original.state_dict())
compiled = copy.deepcopy(model)
for layer in compiled.model.layers:
    layer.mlp.compile(fullgraph=True, backend="aot_eager")

for shape, checked in [((2, 64), True), ((3, 5), False), ((1, 16), True)]:
    tokens, results = torch.randint(99, shape), []
    for each in (original, model, compiled):
        with torch.profiler.profile() as profile:
            output = each(tokens, labels=tokens)
            results.append([output.logits, torch.autograd.grad(output.loss, list(each.parameters()))])
        ran = {event.name for event in profile.events()}
        assert ("GatedBackward" in ran) == (checked and each is not original), shape
        assert "aten::silu_backward" not in ran or not checked or each is original
        torch.testing.assert_close(results[-1], results[0])
    for each in (original, model, compiled):  # as an optimiser would
        for weight in each.parameters():
            weight.detach().mul_(1.5)
print("matched")
"""


def test_a_block_goes_through_a_run_and_back_into_its_model(server, cache_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [making], [swapping] = blocks("your-module", "problem_from_module"), blocks("your-module", "import ModelNew")
    exec(making, names := {})
    names["model"].save_pretrained("llama")

    served = server(f"```python\n{Path(__file__).with_name('swiglu_answer.py').read_text()}```", "I cannot.")
    process, export = (words[1:] for words in commands("your-module", "kernelbench-env"))
    small = flags(devices="cpu", cache_dir=cache_dir, tokenizer_name="bytes", group_size=2, total_steps=1)
    assert cli.main([served.url if word == "URL" else word for word in process] + small) == 0
    assert "class LlamaMLP" in served.tokenizer.decode(served.requests[-1]["prompt"])
    assert cli.main(export + flags(cache_dir=cache_dir)) == 0, capsys.readouterr()

    folder = tmp_path / "runs/mlp/export/modules"
    header = (folder / "kernel_mlp.py").read_text().partition("\nimport")[0]
    assert len(re.findall(r"[\d.]+x eager torch, [\d.]+x torch.compile", header)) == 3, header
    assert "train and eval mode, forward and backward" in header

    variables = {"PYTHONPATH": str(folder), "TORCH_EXTENSIONS_DIR": str(cache_dir / "stock"), "HF_HUB_OFFLINE": "1"}
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # for ninja
    script = BEFORE + swapping + AFTER
    done = subprocess.run([sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True)
    assert done.stdout.strip() == "matched", done.stderr


ON_A_GPU = """
import torch
from gap import Model
from kernel_gap import ModelNew

original, fast = Model(2000).cuda(), ModelNew(2000).cuda()
fast.load_state_dict(original.state_dict())
for rows, checked in ((4096, True), (77, False)):
    x = torch.randn(rows, 2000, device="cuda", requires_grad=True)
    assert fast.uses_kernel(x) == checked
    for model in (fast, torch.compile(fast, fullgraph=True)):
        ours, theirs = ([y := each(x), torch.autograd.grad(y.mean(), [x, each.center])] for each in (model, original))
        torch.testing.assert_close(ours, theirs)
print("matched")
"""


@pytest.mark.gpu
def test_a_triton_kernel_is_exported_and_runs_on_a_gpu(cache_dir, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    problem, answer = ((BUNDLED["triton"].example / name).read_text() for name in ("problem.py", "backward.py"))
    Path("gap.py").write_text(problem.replace("8192", "rows") + "\nrows = 4096\n")
    Path("answers.jsonl").write_text(json.dumps({"problem": "gap.py", "text": answer}))
    scoring = flags(devices="cuda:0", language="triton", cache_dir=cache_dir)
    run = flags(problems="gap.py", replay="answers.jsonl", gradients=True, shapes="varied", run_dir="run")
    assert cli.main(["evaluate", *scoring, *run, *flags(tokenizer_name="bytes")]) == 0, capsys.readouterr()
    assert cli.main(["export", "run", "--format", "module", *scoring]) == 0, capsys.readouterr()
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "run/export/modules")}
    done = subprocess.run([sys.executable, "-c", ON_A_GPU], env=variables, capture_output=True, text=True)
    assert done.stdout.strip() == "matched", done.stderr
