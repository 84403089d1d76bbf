import itertools
from typing import get_args

import pytest

from kernelbench_env.config import ScoringSettings
from kernelbench_env.errors import InputError
from kernelbench_env.problem import Problem
from kernelbench_env.problems import load_problem
from kernelbench_env.resources import data_folder, read_text
from kernelbench_env.rollout.prompts import Prompts
from kernelbench_env.verdict import Baseline, DeviceInfo, Precision, Protocol, Status

RELU = load_problem("starter/relu")
GPU = DeviceInfo(kind="cuda", name="Test GPU", language="cuda", capability="9.0", memory_bytes=80 << 30)
CPU = DeviceInfo(kind="cpu", name="Test CPU", language="cpp", memory_bytes=8 << 30)
DEVICES = {"cuda": GPU, "triton": GPU.model_copy(update={"language": "triton"}), "cpp": CPU}


def task(device=GPU, problem=RELU, folder=None, **settings):
    return Prompts(ScoringSettings(**settings), device, folder).messages(problem)[-1]["content"]


def worked_example(language):
    folder = data_folder("prompts") / "examples" / language
    return load_problem(str(folder / "problem.py")), read_text(folder / "solution.py")


@pytest.mark.parametrize("language", DEVICES)
def test_a_prompt_has_the_device_the_example_and_the_problem(language):
    system, user = Prompts(ScoringSettings(), DEVICES[language]).messages(RELU)
    example, solution = worked_example(language)
    assert (system["role"], user["role"]) == ("system", "user")
    for part in (DEVICES[language].name, example.source, solution, RELU.source):
        assert part in user["content"]
    assert len(user["content"]) < 3600


def test_every_setting_of_the_rules_renders():
    for protocol, precision, baseline in itertools.product(*map(get_args, (Protocol, Precision, Baseline))):
        text = task(protocol=protocol, precision=precision, baseline=baseline)
        assert ("hidden seeds" in text) == (protocol == "strict")
        assert ("allclose" in text) == (protocol == "kernelbench")
        assert ("in eager mode" in text) == (baseline != "compile")
        assert ("under `torch.compile`" in text) == (baseline != "eager")


@pytest.mark.parametrize(
    ("device", "precision", "rule"),
    [
        (GPU, "tf32", "TF32 tensor cores are allowed"),
        (GPU, "fp32", "Do not downcast to TF32, fp16 or bf16"),
        (GPU, "bf16", "cast to bfloat16"),
        (CPU, "tf32", "Do not downcast to fp16 or bf16"),
    ],
)
def test_the_precision_rule_fits_the_device(device, precision, rule):
    assert rule in task(device, precision=precision)


def test_a_problems_source_is_neither_rendered_nor_escaped():
    source = "a = {{ 1 }} if b < 2 else '{% x %}'"
    assert source in task(problem=Problem(id="a.py", name="a", source=source))


def test_a_folder_replaces_files_one_by_one(tmp_path):
    (tmp_path / "examples/cuda").mkdir(parents=True)
    (tmp_path / "examples/cuda/solution.py").write_text("table = {{1, 2}}")
    (tmp_path / "rules.jinja").write_text("Beat {{ settings.baseline }} on {{ problem.id }}.", encoding="utf-16")
    (tmp_path / "system.jinja").write_text("\n")
    [user] = Prompts(ScoringSettings(), GPU, tmp_path).messages(RELU)
    for part in ("Beat eager on starter/relu.", "table = {{1, 2}}", GPU.name, RELU.source):
        assert part in user["content"]
    assert "hidden seeds" not in user["content"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("rules.jinja", "one\n{{ gpu }}", r"rules\.jinja, line 2: 'gpu' is undefined"),
        ("cuda.jinja", "one\n\n{% if %}", r"cuda\.jinja, line 3"),
        ("system.jinja", "{{ 1 // problem.source.count('?') }}", r"system\.jinja, line 1: .*zero"),
        ("task.jinja", "{% include 'gone.jinja' %}", r"no gone\.jinja"),
        ("feedback.jinja", "{{ verdict.speedup * 2 }}", r"feedback\.jinja, line 1"),
        ("feedback.jinja", "Go. {{ typo if cut_off }}", "'typo' is undefined.*`no_code`.*cut off"),
        ("feedback.jinja", "Go. {% for spot in hotspots %}{{ spot.ms }}{% endfor %}", "'ms'.*`correct`"),
        ("feedback.jinja", "Go. {{ verdict.limit_ms and verdict.limit_ms + 'ms' }}", "line 1.*`correct`"),
        ("feedback.jinja", "{{ verdict.feedback }}", "renders as nothing.*`unscored`"),
        ("task.jinja", " ", "renders as nothing"),
        ("taks.jinja", "Go.", r"replaces nothing.*task\.jinja"),
    ],
)
def test_a_bad_template_is_reported_at_start_up(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"(?s){message}"):
        Prompts(ScoringSettings(), GPU, tmp_path)


def test_a_missing_folder_is_reported(tmp_path):
    with pytest.raises(InputError, match="gone does not exist"):
        Prompts(ScoringSettings(), GPU, tmp_path / "gone")


async def test_the_cpu_worked_example_is_correct(scorer):
    verdict = await scorer.score(*worked_example("cpp"))
    assert verdict.status is Status.CORRECT, verdict.feedback


@pytest.mark.gpu
@pytest.mark.parametrize("language", ["cuda", "triton"])
async def test_a_gpu_worked_example_is_correct(gpu_scorer, language):
    verdict = await gpu_scorer.score(*worked_example(language))
    assert verdict.status is Status.CORRECT, verdict.feedback
