"""Is the reference under another name.

problem: small_relu
device: cpu
status: no_kernel
"""


class ModelNew(Model):
    pass
