"""The line through a chart's noisy points. It slopes or bends only as far as they give evidence for that."""

from collections.abc import Iterator, Sequence

import numpy as np

_LEAST_POINTS = 6
_REACHES = (1 / 3, 1 / 6, 1 / 12, 1 / 24)  # of the chart's width
# What each degree of freedom must take off the squared error, in variances. Mallows's Cp asks for 2, which follows
# noise in one chart of three.
_PRICE = 4


def trend(xs: Sequence[float], ys: Sequence[float]) -> list[tuple[float, float, float, float]]:
    """(x, low, value, high) at each point, with two standard errors either way. Empty for too few points."""
    if len(xs) < _LEAST_POINTS:
        return []
    x, y = np.array(xs, float), np.array(ys, float)
    noise = np.mean(np.diff(y) ** 2) / 2  # the points' variance, from neighbours, which a trend hardly affects
    best = min(_smoothers(x), key=lambda each: np.sum((y - each @ y) ** 2) + _PRICE * noise * np.trace(each))
    line, error = best @ y, np.sqrt(noise * np.sum(best**2, axis=1))
    low, value, high = np.clip([line - 2 * error, line, line + 2 * error], y.min(), y.max()).tolist()
    return list(zip(xs, low, value, high, strict=True))


def _smoothers(x: np.ndarray) -> Iterator[np.ndarray]:
    """Matrices that turn the points into a level, one straight line, and lines fitted to ever nearer neighbours."""
    yield np.full((len(x), len(x)), 1 / len(x))
    offsets = (x[None, :] - x[:, None]) / np.ptp(x)
    for reach in (np.inf, *_REACHES):
        weights = np.exp(-0.5 * (offsets / reach) ** 2)
        weights /= weights.sum(axis=1, keepdims=True)
        centre = np.sum(weights * offsets, axis=1, keepdims=True)
        spread = np.sum(weights * (offsets - centre) ** 2, axis=1, keepdims=True)
        yield weights * (1 - centre * (offsets - centre) / (spread + 1e-12))
