"""The untrusted side: the process that runs a submission, and its confinement."""
