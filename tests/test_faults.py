from tests.support.faults import FAULTS, undisturbed_and_disturbed


def test_random_faults_blame_no_answer_lose_none_and_change_no_figure(tmp_path, cache_dir):
    undisturbed, disturbed = undisturbed_and_disturbed(tmp_path, cache_dir, seed=1, rounds=1)
    assert (undisturbed.blamed, disturbed.blamed, disturbed.lost) == ([], [], 0)
    assert disturbed.figures == undisturbed.figures
    assert len(disturbed.struck) >= 2 * len(FAULTS) / 3  # a short-lived victim may be gone before it is found
