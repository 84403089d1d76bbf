import ast

import pytest

from kernelbench_env.errors import InputError
from kernelbench_env.examples import example_answers
from kernelbench_env.problems import load_problem
from kernelbench_env.submission import extract_code
from kernelbench_env.verdict import Status

PROBLEM_IDS = ["starter/relu", "starter/residual_rms_norm"]


async def check_verdicts(scorer, language, problem_id):
    problem = load_problem(problem_id)
    verdicts = [await scorer.score(problem, answer) for answer in example_answers(language)[problem_id]]
    expected = [Status.CORRECT, Status.CORRECT, Status.WRONG, Status.COMPILE_ERROR]
    assert [verdict.status for verdict in verdicts] == expected, [verdict.feedback for verdict in verdicts]
    assert verdicts[0].speedup > verdicts[1].speedup
    assert verdicts[2].launched


@pytest.mark.parametrize("language", ["cpp", "cuda", "triton"])
def test_each_problem_has_four_different_solutions(language):
    answers = example_answers(language)
    assert list(answers) == PROBLEM_IDS
    for completions in answers.values():
        assert len({ast.dump(ast.parse(extract_code(completion))) for completion in completions}) == 4


def test_an_unknown_language_is_refused():
    with pytest.raises(InputError, match="only in cpp, cuda, triton"):
        example_answers("rust")


@pytest.mark.parametrize("problem_id", PROBLEM_IDS)
async def test_cpu_examples_are_good_slow_wrong_and_broken(scorer, problem_id):
    await check_verdicts(scorer, "cpp", problem_id)


@pytest.mark.gpu
@pytest.mark.parametrize("problem_id", PROBLEM_IDS)
@pytest.mark.parametrize("language", ["cuda", "triton"])
async def test_gpu_examples_are_good_slow_wrong_and_broken(gpu_scorer, language, problem_id):
    await check_verdicts(gpu_scorer, language, problem_id)
