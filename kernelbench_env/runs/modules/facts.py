"""What differs between exported modules. Each has its own values in place of these."""

from typing import Any

PROBLEM = ""
KERNEL = ""
CHECKED: dict[str, Any] = {}
