"""Numbers as the terminal shows them."""

import math


def figure(value: float, decimals: int = 2) -> str:
    """With more decimals where two significant digits need them, so that a speedup of 0.0014 does not read as 0."""
    if 0 < abs(value) < 1:
        decimals = max(decimals, 1 - math.floor(math.log10(abs(value))))
    return f"{value:.{decimals}f}"
