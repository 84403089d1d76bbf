"""A Ray cluster of two nodes on loopback, which `two_nodes` runs in a process of its own."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile

import psutil

LOOPBACK_ONLY = {
    # Without this, Ray learns its own address by connecting a socket to a public one. It is read at import.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(),
}


class TwoNodes:
    def __init__(self, process):
        self._process = process
        self.address = process.stdout.readline().strip()
        self.add_second_node()

    def add_second_node(self):
        print(file=self._process.stdin, flush=True)
        self.second_node = psutil.Process(int(self._process.stdout.readline()))

    def kill_second_node(self):
        """As a power cut would: its workers and judges go with it."""
        kill([self.second_node, *self.second_node.children(recursive=True)])


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@contextlib.contextmanager
def two_nodes():
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # short, since it holds sockets
        environment = os.environ | LOOPBACK_ONLY | {"RAY_TMPDIR": folder}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-P", __file__], env=environment, **pipes) as process:
            yield TwoNodes(process)


def serve():
    from ray._private.node import Node
    from ray.cluster_utils import Cluster

    # Even with the dashboard and usage reports off, this process asks cloud metadata addresses where it runs.
    Node.start_api_server = lambda *_, **__: None
    # With no accelerator to detect, nothing else asks them.
    node = {"node_ip_address": "127.0.0.1", "num_cpus": 2, "num_gpus": 0, "resources": {"TPU": 0}}
    cluster = Cluster(shutdown_at_exit=False)
    try:
        notice_soon = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        cluster.add_node(**node, include_dashboard=False, no_monitor=True, _system_config=notice_soon)
        print(cluster.address, flush=True)
        for _ in sys.stdin:
            added = cluster.add_node(**node)
            print(added.all_processes["raylet"][0].process.pid, flush=True)
    finally:
        kill(psutil.Process().children(recursive=True))


if __name__ == "__main__":
    serve()
