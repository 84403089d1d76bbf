"""A run's report: one HTML page that needs nothing beside it."""

from kernelbench_env.runs.report.page import write_comparison, write_report

__all__ = ["write_comparison", "write_report"]
