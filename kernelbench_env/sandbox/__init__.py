"""Only the import path that release 0.1.0 documented."""
