"""`problem_from_module`, which itself compares each problem with its module."""

import dataclasses
import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kernelbench_env import problem_from_module
from kernelbench_env.errors import InputError
from kernelbench_env.harness.signature import signature
from kernelbench_env.problems import load_problem
from kernelbench_env.problems.shown import imported_code
from tests.support import commands

SCALE = 3
X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


def run(problem):
    exec(problem.source, names := {"__name__": "builtins"})
    return names


@dataclasses.dataclass(frozen=True)
class Options:
    gain: float


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


def shifted(x, by=SCALE):
    return x + by + len(commands.flags())


class Base(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.gain

    @property
    def gain(self):
        return self.options.gain


class Model(Base):
    def __init__(self, width):
        super().__init__(width, width, bias=False)
        self.options, self.lock, self.key = Options(0.5), threading.Lock(), "a secret"
        self.layers = nn.ModuleList([nn.Sequential(nn.Linear(width, width), nn.GELU("tanh")), nn.BatchNorm1d(width)])
        self.layers[0][0].weight = self.weight
        self.offset = nn.Parameter(torch.randn(width))
        self.register_buffer("table", torch.randn(width), persistent=False)
        self.steps = [lambda x: x * width, functools.partial(F.leaky_relu, negative_slope=0.3), Doubled.apply]

    @torch.no_grad()
    def forward(self, x: "NotImported", scale=1.0):  # noqa: F821
        for step in [*self.layers, *self.steps]:
            x = step(x)
        return shifted(super().forward(x)) * scale + self.offset + self.table


def test_a_users_module_becomes_source_that_needs_none_of_their_files(tmp_path):
    module = Model(8)
    before, random_state = {k: v.clone() for k, v in module.state_dict().items()}, torch.get_rng_state()
    problem_from_module(module, X).save(tmp_path / "new/mine.py")
    torch.testing.assert_close(module.state_dict(), before)
    assert torch.equal(torch.get_rng_state(), random_state)

    problem = load_problem(str(tmp_path / "new/mine.py"))
    assert "tests" not in problem.source and "secret" not in problem.source
    model = run(problem)["Model"]()
    assert list(model.state_dict()) == list(before)
    assert model.weight is model.layers[0][0].weight
    model.load_state_dict(before)
    torch.testing.assert_close(model(X * 2), module(X * 2))


def test_each_example_is_a_workload_with_its_own_layout():
    class Gather(nn.Module):
        def forward(self, x, index, mask=None, pair=None, scale=1):
            return x[index] * scale + pair[0].sum() + pair[1].exp().sum()

    def example(rows, x, scale):
        causal = torch.full((rows, rows), -torch.inf).triu(1)
        return x.bfloat16(), torch.arange(rows), None, (torch.rand(1, 3).expand(rows, 3), causal), scale

    examples = [example(4, X, 2), example(8, X.t(), 5)]
    by_name = dict(zip(("x", "index", "mask", "pair", "scale"), examples[1], strict=True))
    names = run(problem_from_module(Gather(), examples[0], {k: v for k, v in by_name.items() if v is not None}))
    for workload, given in zip(names["get_workloads"](), examples, strict=True):
        names.update(workload)
        drawn = names["get_inputs"]()
        assert signature(drawn) == signature(given)
        assert torch.equal(drawn[3][1], given[3][1])


@pytest.mark.parametrize(
    ("module", "inputs"),
    [
        (nn.TransformerEncoderLayer(8, 2, 16).eval(), [X]),
        (nn.LSTM(8, 4, batch_first=True), [X]),
        (nn.Sequential(nn.Conv1d(4, 2, 3, padding="same"), nn.LayerNorm(8)).bfloat16(), [X.bfloat16()]),
        (nn.Bilinear(8, 8, 2), [X, X]),
        (nn.Embedding(10, 4).requires_grad_(False), [torch.tensor([1, 9])]),
    ],
)
def test_torchs_own_layers_are_problems(module, inputs):
    model = run(problem_from_module(module, *inputs))["Model"]()
    assert repr(model).partition("(")[2] == repr(module).partition("(")[2]
    assert model.training == module.training
    assert signature(dict(model.state_dict())) == signature(dict(module.state_dict()))


def test_a_transformers_block_is_shown_whole():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    llama = LlamaModel(LlamaConfig(vocab_size=10, **sizes))
    rotation = llama.rotary_emb(X[None], torch.arange(4)[None])
    source = problem_from_module(llama.layers[0], {"hidden_states": X[None], "position_embeddings": rotation}).source
    assert all(f"class Llama{name}(" in source for name in ("DecoderLayer", "Attention", "MLP", "RMSNorm"))
    assert "def rotate_half" in source + imported_code(source)
    assert "import transformers" not in (mlp := problem_from_module(llama.layers[0].mlp, X).source)
    assert "from transformers" not in mlp


class Reads(nn.Module):
    def __init__(self, held):
        super().__init__()
        self.held = held

    def forward(self, x, *, flag=False):
        return x if self.held is None else self.held


class Called(Reads):
    def __call__(self, x):
        return 2 * x


def hooked():
    (module := nn.ReLU()).register_forward_hook(lambda *_: None)
    return module


@pytest.mark.parametrize(
    ("module", "inputs", "cause"),
    [
        (nn.ReLU, [X], "Expected an instance"),
        (nn.ReLU(), [], "expected 1 to 1,000 examples"),
        (nn.ReLU(), [X] * 1001, "not 1,001"),
        (nn.ReLU(), [(X, X)], "example 1 does not fit"),
        (nn.ReLU(), [X, X.double()], "differ in the type, dtype or length of input"),
        (nn.ReLU(), [object()], "input is a object"),
        (nn.Linear(3, 3), [X], "it fails on example 1"),
        (nn.LazyLinear(3), [X], "hooks"),
        (nn.Linear(8, 3, device="meta"), [X], "self.weight has no values"),
        (hooked(), [X], "forward hooks"),
        (Reads(None), [{"x": X, "flag": True}], "flag only by keyword"),
        (Reads(threading.Lock()), [X], "self.held holds a lock"),
        (Reads(torch.randn(5000)), [X], "self.held is a tensor outside the state_dict"),
        (Reads(eval("lambda: 1")), [X], "has not kept the source"),
        (Called(None), [X], "another output"),
    ],
)
def test_what_cannot_be_a_problem_is_named(module, inputs, cause):
    with pytest.raises(InputError, match=cause):
        problem_from_module(module, *inputs)
