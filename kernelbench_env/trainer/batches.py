"""The trainer's side of the Atropos API."""

import logging
import time
from argparse import Namespace
from collections import deque
from typing import Any

import httpx

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_REMINDER_SECONDS = 60.0
_REQUEST_SECONDS = 300.0


class Batches:
    """Gives batches oldest first. Asked for one, the API cuts its whole queue into batches, and gives the newest."""

    def __init__(self, options: Namespace, step: int) -> None:
        self._api = httpx.Client(base_url=options.atropos_url, trust_env=False, timeout=_REQUEST_SECONDS)
        self._taken = step
        self._waiting: deque[list[dict[str, Any]]] = deque()
        trainer = {
            "batch_size": options.samples_per_step,
            "max_token_len": options.seq_len,
            "starting_step": step,
            "num_steps": options.training_steps,
            "checkpoint_dir": str(options.save_path),
            "save_checkpoint_interval": 1,
            "wandb_project": "",
            "wandb_group": "",
        }
        self._api.post("/register", json=trainer).raise_for_status()
        self._fetch()  # the API admits environments only after this, and one may still have to evaluate

    def take(self) -> list[dict[str, Any]]:
        reminded = time.monotonic()
        while not self._waiting and not self._fetch():
            time.sleep(_POLL_SECONDS)
            if time.monotonic() - reminded > _REMINDER_SECONDS:
                logger.info("Waiting for a batch.")  # `train` takes a long silence for a hang
                reminded = time.monotonic()
        return self._waiting.popleft()

    def _fetch(self) -> bool:
        if not (newest := self._get("/batch")["batch"]):
            return False
        made = self._get("/status")["current_step"] - self._taken
        self._taken += made
        self._waiting.extendleft([newest, *(self._get("/batch")["batch"] for _ in range(made - 1))])
        return True

    def _get(self, path: str) -> Any:
        return self._api.get(path).raise_for_status().json()
