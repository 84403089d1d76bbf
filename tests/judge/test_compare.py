import math

import pytest
import torch

from kernelbench_env.judge import compare


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(compare, "CHUNK_ELEMENTS", 10)


@pytest.mark.parametrize("shape", [(), (7,), (35,), (1, 1, 53), (3, 4, 5), (2, 3, 11), (0, 4)])
def test_chunks_are_small_and_cover_every_element_once(shape):
    seen = torch.zeros(shape)
    for _, piece, _ in compare.chunks(seen, seen):
        assert piece.numel() <= 10
        piece += 1
    assert bool((seen == 1).all())


@pytest.mark.parametrize("scale", [1e-30, 4e-6, 1.0, 1e30])
def test_distance_is_relative_at_any_scale(scale):
    expected = torch.full((5, 20), scale)
    actual = expected.clone()
    actual[3, 17] *= 2
    found = compare.distance(actual, expected)
    assert (found.aggregate, found.elementwise) == pytest.approx((0.1, 0.5), rel=1e-5)
    assert compare.distance(torch.zeros(5, 20), expected).aggregate == pytest.approx(1)


def test_memory_order_does_not_matter():
    expected = torch.randn(6, 9)
    assert compare.distance(expected.T.contiguous().T, expected) == compare.EXACT


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_value_that_is_not_finite_is_infinitely_far_and_located(value):
    expected = torch.ones(3, 4, 12)
    actual = expected.clone()
    actual[2, 1, 11] = value
    assert compare.distance(actual, expected) == compare.INFINITE
    assert not compare.all_finite([actual])
    assert "1 of 144 elements are NaN or infinite, one of them at index [2, 1, 11]" in compare.locate(
        actual, expected, 1
    )


def test_large_indices_that_differ_by_one_are_told_apart():
    expected = torch.tensor([2**40, 5])
    assert compare.distance(expected + torch.tensor([1, 0]), expected) != compare.EXACT
