"""The exceptions that reach a user. A bad kernel is a Verdict, never one of these."""


class KernelBenchEnvError(Exception):
    """Something the user can act on. The command line prints the message without a traceback."""


class InputError(KernelBenchEnvError):
    """A setting, problem, answer or stored file is not usable."""


class HostError(KernelBenchEnvError):
    """This machine, or a service it depends on, cannot do the job."""
