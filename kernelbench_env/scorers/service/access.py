"""Who may use the service. It runs whatever code it is sent."""

import ipaddress
import os
import re

from kernelbench_env.errors import InputError

TOKEN_VARIABLE = "KERNELBENCH_ENV_TOKEN"


def read_token(variable: str = TOKEN_VARIABLE) -> str | None:
    token = os.environ.get(variable, "").strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise InputError(f"{variable}: expected printable ASCII without spaces")
    return token or None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
