"""The trusted side: inputs, the reference, comparison, timing and the audit."""
