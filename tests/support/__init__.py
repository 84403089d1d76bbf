"""Loopback servers and stand-ins. They need no pytest, so scripts can use them too."""
