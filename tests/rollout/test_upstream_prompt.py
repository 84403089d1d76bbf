"""Against a made-up checkout in KernelBench's layout, since its own texts are not part of this project."""

import pytest

from kernelbench_env.errors import InputError
from kernelbench_env.problems import load_problem
from kernelbench_env.rollout.upstream_prompt import UpstreamPrompt
from tests.support.commands import records

TEXTS = """
[shared]
problem_statement = "Use {backend_display}.\\n"
instruction = "Name it ModelNew.\\n"
few_shot_example_arch = "src/kernelbench/prompts/before.py"
[backends.cpp]
backend_display = "loops"
one_shot_new_arch = "src/kernelbench/prompts/after.py"
[precision.fp32]
precision_display = "single"
[templates.common]
arch_block = "\\nYours:\\n{ref_arch_src}\\n\\n"
examples_block = "{examples_intro}\\n{examples_entries}"
example_intro_one_shot = "One with {backend_display}.\\n"
example_entry_template = "{example_label} {input_code} to {output_code}\\n"
precision_note = "In {precision_display}."
[options.one_shot]
components = ["problem_statement", "examples_block", "arch_block", "precision_note", "instruction"]
"""
EXPECTED = (
    "Use loops.\n\nOne with loops.\nExample: a + b to { add }\n\nYours:\nSOURCE\n\nIn single.\n\nName it ModelNew.\n"
)


@pytest.fixture
def checkout(tmp_path):
    (folder := tmp_path / "checkout/src/kernelbench/prompts").mkdir(parents=True)
    for name, text in {"prompts.toml": TEXTS, "before.py": "a + b", "after.py": "{ add }"}.items():
        (folder / name).write_text(text)
    (folder.parent / "__init__.py").write_text("raise SystemExit")
    return tmp_path / "checkout"


def test_evaluate_asks_with_it_and_says_so(command, server, checkout, run_dir):
    status, out, _ = command("evaluate", server("correct 2"), upstream_prompt=checkout, protocol="kernelbench")
    task = EXPECTED.replace("SOURCE", load_problem("starter/relu").source)
    assert (status, records(run_dir / "samples.jsonl")[0]["messages"]) == (0, [{"role": "user", "content": task}])
    assert f"Prompt: KernelBench's one-shot prompt, from {checkout}" in out
    assert "Language: cpp" in out
    assert "protocol kernelbench, precision tf32, baseline eager" in out
    assert "env.upstream_prompt was" in command("evaluate", server("correct 2"), protocol="kernelbench")[2]


def test_evaluate_names_our_own_prompt_too(command, server):
    assert "Prompt: this project's." in command("evaluate", server("correct 2"))[1]


def test_an_installed_package_is_read_without_being_imported(checkout, monkeypatch):
    monkeypatch.syspath_prepend(checkout / "src")
    assert UpstreamPrompt("installed", "cpp", "fp32").text("{x}") == EXPECTED.replace("SOURCE", "{x}")


@pytest.mark.parametrize(
    ("texts", "language", "message"),
    [
        (TEXTS, "cuda", "no prompt for cuda, only for cpp"),
        ("[shared", "cpp", "Its layout must be"),
        (TEXTS.replace("{precision_display}", "{gpu}"), "cpp", "KeyError: 'gpu'"),
        (TEXTS.replace("after.py", "gone.py"), "cpp", r"Cannot read .*gone\.py"),
    ],
    ids=["language", "syntax", "placeholder", "example"],
)
def test_texts_that_do_not_fit_are_explained(checkout, texts, language, message):
    (checkout / "src/kernelbench/prompts/prompts.toml").write_text(texts)
    with pytest.raises(InputError, match=message):
        UpstreamPrompt(str(checkout), language, "fp32")


def test_a_folder_without_them_is_refused_before_the_scorer_starts(command, server, tmp_path):
    status, _, err = command("evaluate", server("wrong"), upstream_prompt=tmp_path)
    assert (status, "has neither" in err, "Starting the scorer" in err) == (2, True, False)
