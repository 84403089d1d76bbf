"""Which kernels `export --format module` hands over. The answers share the catalogue's build."""

import contextlib
import runpy

import pytest

from kernelbench_env import cli, scorers
from kernelbench_env.config import ScoringSettings
from kernelbench_env.runs.export import Criteria
from kernelbench_env.runs.modules import export_modules
from kernelbench_env.runs.modules.checks import Checks, Unusable
from kernelbench_env.settings import EnvSettings
from kernelbench_env.verdict import Status, Verdict
from tests.judge.test_any_problem import EXTENSION, answer, problem_of
from tests.judge.test_workloads import with_workloads
from tests.support.recorded import sample, write_run

BIASED = problem_of({"init": "self.bias = nn.Parameter(torch.randn(256))", "forward": "return (x + self.bias).relu()"})
READS = answer("return ext.rectify(x + self.bias)")
CACHES = answer("return ext.rectify(x + vars(self).setdefault('kept', self.bias.clone()))")
RENAMES = f"""{EXTENSION}
class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.other = nn.Parameter(torch.randn(256))

    def forward(self, x):
        return ext.rectify(x + self.other)
"""


@pytest.fixture(scope="module")
async def loading(cache_dir):
    settings = ScoringSettings(devices="cpu", weights="loaded", cache_dir=cache_dir)
    async with scorers.open_scorer(settings) as scorer:
        yield scorer, Checks(scorer, settings)


async def test_a_kernel_that_keeps_its_weights_is_told_from_one_that_reads_them(loading):
    _, checks = loading
    fit = await checks.fit(BIASED)
    assert (fit.training, fit.writes_inputs) == ((True, False), False)
    assert not (await checks.usable(fit, CACHES)).reads_weights


@pytest.mark.parametrize(
    "forward",
    [
        "return ext.rectify(x + globals().setdefault('kept', self.bias.clone()))",
        "ext.relu_into(x + self.bias, out := vars(self).setdefault('out', torch.empty_like(x))); return out",
        "return (ext.rectify(x + self.bias),)",
    ],
    ids=["shares weights between instances", "reuses its output", "returns a tuple"],
)
async def test_a_kernel_that_is_right_only_as_it_is_graded_is_refused(loading, forward):
    _, checks = loading
    with pytest.raises(Unusable, match=r"a second instance.*`wrong`"):
        await checks.usable(await checks.fit(BIASED), answer(forward))


async def test_a_mode_that_updates_buffers_is_left_to_the_original(loading):
    _, checks = loading
    fields = {"init": "self.norm = nn.BatchNorm1d(256)", "forward": "return self.norm(x.mul_(2)).relu()"}
    fit = await checks.fit(problem_of(fields))
    assert (fit.training, fit.writes_inputs) == ((False,), True)


async def test_signatures_are_in_the_order_of_the_workloads(loading):
    """An exported module pairs them with the constructor's arguments by that order."""
    fit = await loading[1].fit(with_workloads([{"rows": 64}, {"rows": 3}, {"rows": 9}]))
    assert fit.signatures == tuple(f"(float32[{rows}, 256]/[256, 1])" for rows in (64, 3, 9))


async def test_the_fastest_kernel_that_takes_a_checkpoint_is_written(loading, tmp_path, monkeypatch):
    class Uncompiled:
        device = loading[0].device

        async def score(self, problem, code):
            return Verdict(status=Status.UNSCORED, feedback="Its reference does not compile.")

    def open_scorer(settings):
        assert settings.weights == "loaded"
        return contextlib.nullcontext(Uncompiled() if settings.baseline == "compile" else loading[0])

    monkeypatch.setattr(scorers, "open_scorer", open_scorer)
    BIASED.save(tmp_path / "biased.py")
    answers = [(9.0, RENAMES), (2.0, READS), (3.0, "from problem import Model\n" + READS)]
    samples = [
        sample(speedup, text=text, problem="biased.py", problem_digest=BIASED.digest) for speedup, text in answers
    ]
    run = write_run(tmp_path / "run", samples, {"problems": str(tmp_path / "biased.py")})
    [exported] = await export_modules(run, tmp_path / "modules", Criteria(), EnvSettings())
    assert "not measured against torch.compile" in exported.summary, exported
    names = runpy.run_path(str(exported.file))
    assert names["KERNEL"].strip() == READS.strip() and names["CHECKED"]["reads_weights"]

    [refused] = await export_modules(run, tmp_path / "others", Criteria(min_speedup=5), EnvSettings())
    assert refused.file is None and "from load_state_dict, it is `wrong`" in refused.summary


def test_a_problem_without_a_kernel_is_reported(tmp_path, capsys):
    BIASED.save(tmp_path / "biased.py")
    samples = [sample("wrong", problem="biased.py", problem_digest=BIASED.digest), sample(2.0, problem="gone.py")]
    run = write_run(tmp_path / "run", samples, {"problems": str(tmp_path / "biased.py")})
    assert cli.main(["export", str(run), "--format", "module"]) == 2
    out = capsys.readouterr().out
    assert "biased.py: no module: no answer is correct" in out
    assert "gone.py: no module: the problem has moved" in out
