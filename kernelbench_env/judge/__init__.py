"""TRUSTED. Inputs, the reference, the comparison, the clock that is paid, and the audit. Never imports `runner`."""
