"""Scoring on Modal, and the logic of the entry points in `modal_deploy.py`."""
