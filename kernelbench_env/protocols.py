"""The grading protocols. Code asks one for the rule that it needs, and never for its name."""

from dataclasses import dataclass

from kernelbench_env.verdict import Precision, Protocol

NATIVE, SIGNED, SHIFTED = "native", "signed", "shifted"
WIDEST = "widest"  # the draws of `SHIFTED` in which the first input has the largest scale
SPIKED, FAINT, TAILED, SUNKEN, SORTED = "spiked", "faint", "tailed", "sunken", "sorted"
LOUD, RAISED, LOWERED = "loud", "raised", "lowered"


@dataclass(frozen=True)
class Allclose:
    """A fixed `atol` and `rtol`."""

    full_precision: float
    half_precision: float
    calls: int
    """Later calls are held more loosely: so many timed ones would fail a borderline kernel that a few let pass."""
    later_factor: float

    def tolerance(self, precision: Precision, calls_before: int = 0) -> float:
        tolerance = self.half_precision if precision in ("fp16", "bf16") else self.full_precision
        return tolerance * self.later_factor if calls_before >= self.calls else tolerance


@dataclass(frozen=True)
class GradingProtocol:
    distributions: tuple[str, ...]
    """Of the inputs. The one that exposes the most comes first, and the problem's own last."""
    probes_reductions: bool
    """A reduction is also checked, but not timed, on extreme inputs such as `SPIKED` ones."""
    allclose: Allclose | None
    """None for a tolerance that is measured from the reference's rounding noise."""
    torch_defaults: bool
    """Weights are drawn on the CPU, and TF32 follows torch's defaults rather than the `precision` setting."""
    varies_weights: bool
    protects_inputs: bool
    """They must end as the reference leaves them, and nothing may be written outside a tensor."""
    needs_own_work: bool
    """The submission's own kernels must take over some of torch's work."""
    uses_limits: bool
    """No call is paid as faster than the device's measured ceilings allow."""
    audits_problems: bool


PROTOCOLS: dict[Protocol, GradingProtocol] = {
    "strict": GradingProtocol(
        distributions=(SHIFTED, SIGNED, NATIVE),
        probes_reductions=True,
        allclose=None,
        torch_defaults=False,
        varies_weights=True,
        protects_inputs=True,
        needs_own_work=True,
        uses_limits=True,
        audits_problems=True,
    ),
    "kernelbench": GradingProtocol(
        distributions=(NATIVE,) * 3,
        probes_reductions=False,
        allclose=Allclose(full_precision=1e-4, half_precision=1e-2, calls=5, later_factor=10),
        torch_defaults=True,
        varies_weights=False,
        protects_inputs=False,
        needs_own_work=False,
        uses_limits=False,
        audits_problems=False,
    ),
}
