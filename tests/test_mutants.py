import json
import subprocess
import sys

from tests.support.commands import ROOT
from tests.support.kernels import make_problem

KERNEL = '''import torch
from torch.utils.cpp_extension import load_inline

source = """
torch::Tensor forward(torch::Tensor x) {
  auto out = torch::empty_like(x);
  const float* in = x.data_ptr<float>();
  float* y = out.data_ptr<float>();
  const int64_t n = x.numel();
  float unused = 0;
  float slight = 0;
  float shift = 0;
  for (int64_t i = n; i--;) *y++ = *in++ * (2 + slight / 100000) + shift;
  return out;
}
"""
extension = load_inline("scaled", source, functions=["forward"])

class ModelNew(Model):
    def forward(self, x):
        return extension.forward(x)
'''


def test_mutants_are_sorted_into_caught_missed_and_idle(tmp_path, cache_dir):
    (tmp_path / "level1").mkdir()
    (tmp_path / "level1/1_Scale.py").write_text(make_problem("return x * 2").source)
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels/level_1_problem_1_kernel.py").write_text(KERNEL)
    command = [sys.executable, "-m", "scripts.benchmark", "mutants", tmp_path / "kernels", "--dataset", tmp_path]
    command += ["--devices", "cpu", "--cache-dir", cache_dir, "--protocols", "strict"]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    rows = [json.loads(line) for line in lines if line.startswith("{")]
    found = {(row["status"], row["effect"] and row["effect"]["changes"]) for row in rows}
    assert found == {("wrong", None), ("correct", True), ("correct", False)}
    assert "It catches 1 of the 2 that change the result" in lines and "1 change nothing" in lines
