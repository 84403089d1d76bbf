import itertools
import json
import re
from typing import get_args

import pytest

from kernelbench_env import cli
from kernelbench_env.errors import InputError
from kernelbench_env.languages import BUNDLED
from kernelbench_env.problem import Problem
from kernelbench_env.problems import load_problem
from kernelbench_env.rewards import RECIPES
from kernelbench_env.rollout.prompts import Prompts
from kernelbench_env.settings import EnvSettings
from kernelbench_env.system.hardware import describe_device
from kernelbench_env.system.resources import data_folder, read_text
from kernelbench_env.verdict import Baseline, DeviceInfo, Precision, Protocol, Status, Verdict

RELU = load_problem("starter/relu")
GPU = DeviceInfo(kind="cuda", name="Test GPU", language="cuda", capability="9.0", memory_bytes=80 << 30)
CPU = DeviceInfo(kind="cpu", name="Test CPU", language="cpp", memory_bytes=8 << 30)
DEVICES = {"cuda": GPU, "triton": GPU.model_copy(update={"language": "triton"}), "cpp": CPU}


def task(device=GPU, problem=RELU, folder=None, **settings):
    return Prompts(EnvSettings(**settings), device, folder).messages(problem)[-1]["content"]


def worked_example(language):
    folder = data_folder("prompts") / "examples" / language
    return load_problem(str(folder / "problem.py")), read_text(folder / "solution.py")


@pytest.mark.parametrize("language", DEVICES)
def test_a_prompt_has_the_device_the_example_and_the_problem(language):
    system, user = Prompts(EnvSettings(), DEVICES[language]).messages(RELU)
    example, solution = worked_example(language)
    assert (system["role"], user["role"]) == ("system", "user")
    for part in (DEVICES[language].name, example.source, solution, RELU.source):
        assert part in user["content"]
    assert len(user["content"]) < 4200


def test_every_setting_of_the_rules_renders():
    for protocol, precision, baseline in itertools.product(*map(get_args, (Protocol, Precision, Baseline))):
        text = task(protocol=protocol, precision=precision, baseline=baseline)
        assert ("hidden seeds" in text) == (protocol == "strict")
        assert ("allclose" in text) == (protocol == "kernelbench")
        assert ("in eager mode" in text) == (baseline != "compile")
        assert ("under `torch.compile`" in text) == (baseline != "eager")
        assert ("extreme inputs" in text) == ("none of the work" in text) == (protocol == "strict")
        assert ("are cast to" in text) == (precision in ("fp16", "bf16"))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("changes", [{}, {"partial_credit": False}, {"protocol": "kernelbench"}])
def test_the_prompt_says_what_the_recipe_pays(recipe, changes):
    if recipe == "roofline" and "protocol" in changes:
        changes = {"baseline": "compile"}
    text, settings = task(reward=recipe, **changes), EnvSettings(reward=recipe, **changes)

    def pay(status="correct", speedup=None, own=None, share=1):
        times = speedup and {"speedup": speedup, "kernel_ms": 1 / speedup, "reference_ms": 1, "limit_ms": 0.01}
        figures = {"own_speedup": own or speedup, "own_share": share} if speedup else {}
        verdict = Verdict(status=status, launched=True, protocol=settings.protocol, **times or {}, **figures)
        return RECIPES[recipe](verdict, settings)

    assert ("earns more the" in text) == (pay(speedup=3) > pay(speedup=2))
    assert ("autocast" in text) == (pay(speedup=2, own=1) < pay(speedup=2))
    assert ("earns a little" in text) == (pay("wrong") > 0)
    assert ("less than any failure" in text) == (pay("cheated") < pay("no_code"))
    gain = re.search(r"A gain of (\d+)% earns full credit", text)
    assert bool(gain) == ("autocast" in text)
    if gain:
        full = 1 + int(gain[1]) / 100
        assert pay(speedup=full, share=0.01) == pytest.approx(pay(speedup=full))
        assert pay(speedup=full - 0.01, share=0.01) < pay(speedup=full - 0.01)


def test_the_prompt_states_the_limits_and_promises_nothing_for_a_users_function():
    text = task(max_turns=3, turn_credit="best", build_timeout=90, run_timeout=20, length_penalty=0.1)
    for part in ("up to 3 turns", "best answer counts", "take 90 s", "together 20 s", "Longer replies", "specialise"):
        assert part in text
    text = task(reward="mine.py:pay", shapes="varied")
    assert not any(part in text for part in ("earn", "turns", "specialise"))


@pytest.mark.parametrize("language", BUNDLED)
def test_the_command_prints_any_languages_prompt_without_its_device(monkeypatch, capsys, language):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    arguments = ["prompt", "starter/relu", "--env.language", language, "--env.reward", "fast_p"]
    assert cli.main(arguments) == 0
    text, notes = capsys.readouterr()
    assert BUNDLED[language].instructions in text and RELU.source in text and "speedup above 1 " in text
    assert ("is an example" in notes) == (language != "cpp") == (describe_device(language, None).name not in text)
    assert cli.main([*arguments, "--json"]) == 0
    system, user = json.loads(capsys.readouterr().out)
    assert text == f"{system['content']}\n\n{user['content']}\n"


@pytest.mark.parametrize(
    ("device", "precision", "rule"),
    [
        (GPU, "tf32", "TF32 tensor cores are allowed"),
        (GPU, "fp32", "do not downcast to TF32, fp16 or bf16"),
        (GPU, "bf16", "cast to bfloat16"),
        (CPU, "tf32", "do not downcast to fp16 or bf16"),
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
    [user] = Prompts(EnvSettings(), GPU, tmp_path).messages(RELU)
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
        Prompts(EnvSettings(), GPU, tmp_path)


def test_a_missing_folder_is_reported(tmp_path):
    with pytest.raises(InputError, match="gone does not exist"):
        Prompts(EnvSettings(), GPU, tmp_path / "gone")


def test_the_command_prints_what_a_run_on_this_cpu_asks(scorer, capsys):
    assert cli.main(["prompt", "starter/relu", "--env.devices", "cpu", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == Prompts(EnvSettings(), scorer.device).messages(RELU)
    assert "Test CPU, with AVX2." in task(CPU.model_copy(update={"vectors": "AVX2"}))


async def test_the_cpu_worked_example_is_correct(scorer):
    verdict = await scorer.score(*worked_example("cpp"))
    assert verdict.status is Status.CORRECT, verdict.feedback


@pytest.mark.gpu
@pytest.mark.parametrize("language", ["cuda", "triton"])
async def test_a_gpu_worked_example_is_correct(gpu_scorer, language):
    verdict = await gpu_scorer.score(*worked_example(language))
    assert verdict.status is Status.CORRECT, verdict.feedback
