import pytest

from kernelbench_env.submission import extract_code, opened_reasoning, strip_reasoning, why_no_code

KERNEL = '''import torch
from torch.utils.cpp_extension import load_inline

source = """
#include <torch/extension.h>
torch::Tensor twice(torch::Tensor x) { return x + x; }
"""
ext = load_inline(
    name="twice", cpp_sources=source, functions=["twice"]
)
'''
CLASS = """class ModelNew(torch.nn.Module):
    def forward(self, x):
        return ext.twice(x)
"""
SOLUTION = f"{KERNEL}\n{CLASS}"
DRAFT = SOLUTION.replace("twice", "draft")
USAGE = "x = torch.ones(4)\nmodel = ModelNew()\nprint(model(x))\n"
TAGS = [
    ("<think>", "</think>"),
    ("<THINKING>", "</THINKING>"),
    ("<reasoning>", "</reasoning>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
]


def fenced(code, language="python"):
    return f"```{language}\n{code}```\n"


ANSWERS = {
    "prose around a block": f"Here's the plan.\n\n{fenced(SOLUTION)}\nIt's faster.",
    "heading": f"# Solution\n{fenced(SOLUTION)}",
    "no language": fenced(SOLUTION, ""),
    "wrong language": fenced(SOLUTION, "cpp"),
    "titled fence": fenced(SOLUTION, 'Python title="model.py"'),
    "tildes": f"~~~python\n{SOLUTION}~~~",
    "four backticks": f"````python\n{SOLUTION}````",
    "fence after prose": f"Here's the code: {fenced(SOLUTION)}",
    "code on the fence's line": f"```python {SOLUTION}```",
    "fence after code": f"```python\n{SOLUTION.rstrip()}```\nDone.",
    "no closing fence": f"```python\n{SOLUTION}",
    "no opening fence": f"{SOLUTION}```\nThat is all.",
    "answer tags": f"<answer>\n{SOLUTION}</answer>",
    "code tags": f"<code>{SOLUTION}</code>",
    "in a list": "1. The code:\n" + "".join(f"   {line}" for line in fenced(SOLUTION).splitlines(keepends=True)),
    "no fences": f"Sure, here's one.\n\n{SOLUTION}\nThis is faster (I think).\n- one pass\n",
    "windows": "\ufeff" + f"Code:\n{fenced(SOLUTION)}".replace("\n", "\r\n"),
    "end of turn": f"```python\n{SOLUTION}```<|im_end|>\n",
    "end of turn, no fences": f"{SOLUTION}<|im_end|>",
    "usage afterwards": f"{fenced(SOLUTION)}Use it so:\n{fenced(USAGE)}{fenced('python run.py', 'bash')}",
    "reference first": fenced("import torch\nx = 1\nclass Model(torch.nn.Module): ...\n") + fenced(SOLUTION),
    "revision": f"{fenced(DRAFT)}That has a bug. Fixed:\n{fenced(SOLUTION)}",
    "abandoned draft": f"```python\n{DRAFT[:110]}\n{fenced(SOLUTION)}",
    "revision cut off": f"{fenced(SOLUTION)}Better:\n```python\n{DRAFT[:-3]}",
    "last revision unclosed": f"{fenced(DRAFT)}Better:\n```python\n{SOLUTION}",
    "sketch afterwards": fenced(SOLUTION) + "In short:\n" + fenced("class ModelNew(nn.Module):\n    ...\n"),
    "kernel in its own block": f"{fenced('int x = 1;', 'cpp')}{fenced(KERNEL)}Then:\n{fenced(CLASS)}{fenced(USAGE)}",
    "tag mentioned in prose": f"I skip the `<think>` step.\n{fenced(SOLUTION)}",
    "reasoning, no fences": f"<think>Easy.</think>\n\n{SOLUTION}",
}


@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
def test_the_solution_is_found(answer):
    assert extract_code(answer).strip() == SOLUTION.strip()


@pytest.mark.parametrize(("opener", "closer"), TAGS)
def test_code_is_never_taken_from_reasoning(opener, closer):
    reasoning = f"Let me try.\n{fenced(DRAFT)}"
    assert extract_code(f"{opener}{reasoning}{closer}{fenced(SOLUTION)}") == SOLUTION
    assert extract_code(f"{reasoning}{closer}{fenced(SOLUTION)}") == SOLUTION
    assert extract_code(f"{fenced(SOLUTION)}{opener}{reasoning}") == SOLUTION
    assert extract_code(f"{opener}{reasoning}{closer}I give up.") is None
    assert extract_code(f"{reasoning}{closer}I give up.") is None
    assert extract_code(f"{DRAFT}{closer}I give up.") is None
    assert extract_code(f"Well. {opener}{reasoning}") is None


@pytest.mark.parametrize("start", ["We need a kernel.\n", "we could try\n", "\n", ""])
def test_reasoning_is_known_without_its_special_tokens(start):
    reasoning = f"analysis{start}{fenced(DRAFT)}That reads past the end, so"
    assert extract_code(reasoning) is None
    assert "reasoning that never ends" in why_no_code(reasoning)
    assert extract_code(f"{reasoning} no.assistantfinalI give up.") is None
    assert extract_code(f"{reasoning} again.assistantfinal{fenced(SOLUTION)}") == SOLUTION


@pytest.mark.parametrize("start", ["Analysis\n", "analysis: it is bound by memory.\n", "My analysisX\n"])
def test_an_answer_may_begin_with_an_analysis(start):
    assert extract_code(start + fenced(SOLUTION)) == SOLUTION
    assert extract_code(f"analysis_size = 4\n{SOLUTION}").endswith(SOLUTION)


@pytest.mark.parametrize(("opener", "closer"), TAGS)
def test_a_prompt_may_open_the_reasoning(opener, closer):
    assert opened_reasoning(f"Use {opener} tags.<|assistant|>{opener}\n") == f"{opener}\n"
    assert opened_reasoning(f"Use {opener} tags.<|assistant|>") == ""
    assert opened_reasoning(f"<|assistant|>{opener}\n{closer}\n") == ""


def test_text_between_spells_of_reasoning_is_kept():
    assert strip_reasoning("<think>a</think>one<think>b</think>two<think>c") == "one\ntwo"
    assert strip_reasoning("nothing to strip\n") == "nothing to strip\n"


@pytest.mark.parametrize(
    "code",
    [
        f"\n\n# A comment\n{SOLUTION}\nif __name__ == '__main__':\n    print(ModelNew())\n",
        f'"""Usage:\n\n```python\nModelNew()\n```\n"""\n{SOLUTION}',
        f"# no <think> here\n{SOLUTION}# nor </think>\nTAG = '<think>'\n",
        f'"""Has no <think> step."""\n{SOLUTION}',
        SOLUTION.replace("ModelNew", "Fast") + "\nModelNew = Fast\n",
        SOLUTION.replace("(self, x):", "(self, x)"),
        SOLUTION.replace('}\n"""', "}\n"),
        f"{SOLUTION})\n",
    ],
)
def test_a_source_file_is_returned_whole_even_if_broken(code):
    assert extract_code(code) == code
    assert extract_code(f"Here:\n{fenced(code)}Done.") == code


def test_a_solution_that_is_cut_off_is_returned():
    assert extract_code(f"```python\n{SOLUTION[:-4]}") == SOLUTION[:-4]


def test_a_corrected_class_keeps_the_kernel_before_it():
    fixed = CLASS.replace("twice(x)", "twice(x.contiguous())")
    assert extract_code(f"{fenced(SOLUTION)}It needs one change:\n{fenced(fixed)}") == f"{SOLUTION}\n{fixed}"


@pytest.mark.parametrize(
    "answer", ["", " \n", "I would write a class ModelNew here.", fenced(USAGE), fenced(KERNEL), "# class ModelNew:\n"]
)
def test_an_answer_without_a_definition_has_no_code(answer):
    assert extract_code(answer) is None


@pytest.mark.parametrize(
    ("answer", "slip"),
    [
        (f"<think>Maybe:\n```python\n{SOLUTION}```\nBut wait", "only inside reasoning that never ends"),
        (f"<think>\n{SOLUTION}</think>That is all.", "only inside the reasoning"),
        ("<think>Let me see", "reasoning never ends"),
        ("Sure.\n<think>Let me see", "reasoning never ends"),
        (f"<think>\n{SOLUTION}</think>Done.<think>Or", "only inside the reasoning"),
        (f"<think>\n{SOLUTION}</think>{fenced(SOLUTION.replace('ModelNew', 'Fast'))}", "named Fast."),
        (fenced(SOLUTION.replace("ModelNew", "Fast") + CLASS.replace("ModelNew", "Model")), "named Fast."),
        (f"Here:\n```python\n{KERNEL}", "cut off"),
        (f"<think>\n{SOLUTION}</think>{fenced('int x;', 'cpp')}```python\n{KERNEL[:110]}", "cut off"),
        (f"{KERNEL}```\nThat is all.", "no class ModelNew"),
        (f"```python\n{SOLUTION.replace('ModelNew', 'FastModel')}```", "named FastModel. It must be named ModelNew"),
        (SOLUTION.replace("ModelNew", "Model").replace("\n", "\r\n"), "named Model."),
        (KERNEL, "no class ModelNew"),
        ("```cuda\n__global__ void relu(float* x) {}\n```", "C++ without Python"),
        ("```cpp\n#include <torch/torch.h>\nclass ModelNew : public torch::nn::Module {};\n```", "C++ without Python"),
        ("I cannot do that.", "no code that defines ModelNew"),
    ],
)
def test_a_slip_is_named(answer, slip):
    assert extract_code(answer) is None
    assert slip in why_no_code(answer)


def test_nothing_is_executed(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\n{CLASS}"
    assert extract_code(code) == code
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("unit", ["`", "```\n", '"""', '\\"""', "<think></think>", "(", " ", "a,", "import (\n", "\0"])
def test_a_long_run_of_junk_does_not_hide_the_solution(unit):
    assert extract_code(f"Junk:\n{unit * (200_000 // len(unit))}\n{fenced(SOLUTION)}") == SOLUTION
