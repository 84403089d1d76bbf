"""TRUSTED. One machine's scoring: preparation, the queue, judges, the fork server, and whose fault a failure is."""
