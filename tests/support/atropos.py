"""The real Atropos API on a free loopback port, and the trainer's side of it."""

import json
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from typing import Any, Self

_SERVE = """
import socket, sys, uvicorn
config = uvicorn.Config("atroposlib.api:app", log_level="warning")
uvicorn.Server(config).run(sockets=[socket.socket(fileno=int(sys.argv[1]))])
"""


class AtroposApi:
    """with AtroposApi() as api: `api.register(...)`, start the environment on `api.url`, then `api.next_batch()`."""

    _port = 0

    def __enter__(self) -> Self:
        """Entering again after an exit starts an empty API on the same port."""
        # The socket listens before the server starts, so no one else can take the port and early requests just wait.
        with socket.create_server(("127.0.0.1", self._port)) as listener:
            self._port = listener.getsockname()[1]
            self.url = f"http://127.0.0.1:{self._port}"
            command = [sys.executable, "-c", _SERVE, str(listener.fileno())]
            self._process = subprocess.Popen(command, pass_fds=[listener.fileno()])
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._process.kill()
        self._process.wait()

    def call(self, path: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
            return json.load(response)

    def register(self, batch_size: int, max_token_len: int = 65536, num_steps: int = 1000) -> None:
        """Registers a trainer and asks for a first batch, which is what lets environments in."""
        trainer = {"wandb_group": "", "wandb_project": "", "checkpoint_dir": "", "save_checkpoint_interval": -1}
        sizes = {"batch_size": batch_size, "max_token_len": max_token_len, "starting_step": 0, "num_steps": num_steps}
        self.call("/register", trainer | sizes)
        self.call("/batch")

    def next_batch(self, alive: Callable[[], bool] = lambda: True, timeout: float = 600) -> list[dict[str, Any]]:
        """The groups of one batch. Fails at once when `alive` says that the environment has ended."""
        deadline = time.monotonic() + timeout
        while True:
            running = alive()
            if batch := self.call("/batch")["batch"]:
                return batch
            if not running or time.monotonic() > deadline:
                raise RuntimeError("no batch came" if running else "the environment ended before sending a batch")
            time.sleep(0.1)
