"""The scorer that `scorer: ray` opens."""

import asyncio
import logging
import os
import socket
import sys
import time
from collections import Counter
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError

from kernelbench_env import __version__
from kernelbench_env.config import ScoringSettings
from kernelbench_env.engine.dispatch import Dispatcher
from kernelbench_env.engine.judge_pool import JobResult
from kernelbench_env.engine.preparation import Submission
from kernelbench_env.errors import HostError, InputError
from kernelbench_env.harness.messages import NeedsBuild
from kernelbench_env.judge.jobs import MOST_SIBLINGS, Fault, Job, Stage
from kernelbench_env.judge.runners import Rejected
from kernelbench_env.problem import Problem
from kernelbench_env.scorers.front import Front
from kernelbench_env.scorers.ray.actors import BuildActor, JudgeActor, Prepared
from kernelbench_env.scorers.ray.fleet import CallFailed, Fleet
from kernelbench_env.scorers.ray.plan import barred_nodes, make_plan
from kernelbench_env.verdict import Audit, Depth, DeviceInfo, Verdict

NODE_LABEL = "ray.io/node-id"
CALLS_PER_JUDGE = 2 * MOST_SIBLINGS  # an idle judge starts on the first to arrive, so a batch must form behind another


class RayScorer(Front):
    def device_states(self) -> dict[str, str]:
        return {member.label: member.state for member in self._judges.members}

    async def _start(self) -> DeviceInfo:
        nodes, free = await asyncio.to_thread(_join_cluster)
        plan = make_plan(self._settings, list(nodes.values()), free)
        values = self._settings.model_dump() | {"devices": "cuda:0" if plan.gpu else "cpu"}
        if self._settings.cache_dir == ScoringSettings().cache_dir:
            del values["cache_dir"]  # each node has its own user's

        options = {"num_gpus": int(plan.gpu), "num_cpus": plan.judge_cores, "accelerator_type": plan.model}
        barred: list[set[str]] = [set()] * plan.judges if plan.gpu else barred_nodes(nodes, plan.judges)
        self._judges = self._fleet("judge", JudgeActor, barred, CALLS_PER_JUDGE, options, values)
        device = await self._judges.start()
        assert device is not None
        device = device.model_copy(update={"count": sum(not member.failure for member in self._judges.members)})

        # After the judges, which say what to build for, and whose cores builders must not take.
        workers, options = max(plan.builder_cores, 1), {"num_cpus": plan.builder_cores}
        barred, arguments = barred_nodes(nodes, 1) * plan.builders, (values, device.capability, workers)
        self._builders = self._fleet("builder", BuildActor, barred, 2 * workers, options, *arguments)
        await self._builders.start()
        builds, judges = _Builds(self._builders), _Judges(self._judges)
        self._dispatcher = Dispatcher(self._settings, device, builds, judges, plan.builders * workers)
        return device

    def _fleet(
        self, role: str, kind: type, barred: list[set[str]], calls: int, options: dict[str, Any], *args: object
    ) -> Fleet:
        """One actor for each set of barred nodes. SPREAD is a hint, and one that claims nothing is placed at random."""
        actor: Any = ray.remote(kind)
        options = options | {"max_restarts": -1, "scheduling_strategy": "SPREAD"}
        each = [options | {"label_selector": {NODE_LABEL: f"!in({','.join(ids)})"} if ids else {}} for ids in barred]
        each[0]["num_cpus"] = 0  # so that on a shrunken cluster one kind cannot crowd the other out altogether
        fleet = Fleet(role, [actor.options(**own).remote(__version__, *args) for own in each], calls)
        self._exit.push_async_callback(fleet.close)
        return fleet

    async def _grade(self, problem: Problem, code: str, completion: str, depth: Depth) -> Verdict:
        if all(member.failure for member in self._builders.members):
            raise HostError(f"No builder is left in service. {self._builders.members[0].failure}")
        return await self._dispatcher.grade(Submission(problem, code, depth))

    async def _audit(self, problem: Problem) -> Audit:
        return await self._dispatcher.audit(problem)

    def _metrics(self) -> dict[str, float]:
        sums: Counter[str] = Counter()
        for member in (*self._judges.members, *self._builders.members):
            sums.update(member.metrics)
        reporting = max(1, sum(bool(member.metrics) for member in self._builders.members))
        busy_seconds = sums.pop("busy_seconds", 0)
        behind_a_batch = sum(max(0, member.calls.total() - MOST_SIBLINGS) for member in self._judges.members)
        return {name: value / reporting if name.endswith("_share") else value for name, value in sums.items()} | {
            "retries": self._dispatcher.retries,
            "queue_depth": self._judges.queue_depth + behind_a_batch,
            "device_busy_share": busy_seconds / ((time.monotonic() - self._started) * self.device.count),
            "requests_resent": self._judges.losses + self._builders.losses,
        }


class _Builds:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def prepare(self, submission: Submission) -> None:
        await self.build(submission, None, on_device=False)

    async def build(self, submission: Submission, need: NeedsBuild | None, on_device: bool) -> None:
        prepared: Prepared
        _, prepared = await self._fleet.call("", "build", submission, need, on_device)
        vars(submission).update(vars(prepared.submission))  # as a local build would have changed it
        if prepared.rejection:
            raise Rejected(*prepared.rejection)


class _Judges:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def run(self, job: Job) -> JobResult:
        result: JobResult
        asked = time.monotonic()
        try:
            member, (result, seconds) = await self._fleet.call(job.problem.digest, "run", job)
        except CallFailed as failure:
            return JobResult(Fault(str(failure), shortage=True), Stage(), True, 0.0)
        if not result.judge_is_healthy:
            self._fleet.retire(member, "it keeps failing its known-good kernel.")
        return replace(result, queue_seconds=result.queue_seconds + max(0, time.monotonic() - asked - seconds))


def _join_cluster() -> tuple[dict[str, dict[str, float]], dict[str, float]]:
    """Never starts a cluster. The connection is the process's, and a trainer may share it, so it is left open."""
    if not ray.is_initialized():
        address = os.environ.get("RAY_ADDRESS") or "auto"
        if address == "local" or "://" in address:
            raise InputError("RAY_ADDRESS: expected the head node's HOST:PORT. Run this on a node of the cluster.")
        try:
            if address != "auto":  # Ray itself would keep trying for many minutes
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), 10).close()
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, OverflowError, ValueError, RuntimeError, RayError) as error:
            raise HostError(
                f"Cannot join a Ray cluster: {error}\nRun `ray start --head`, or set RAY_ADDRESS to HOST:PORT."
            ) from None
        _notices_to_stderr()
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}, ray.available_resources()


def _notices_to_stderr() -> None:
    """Ray tells of a lost worker on stdout, whatever its settings, and that is where `score --json` writes."""
    worker: Any = sys.modules.get("ray._private.worker")
    if show := getattr(worker, "print_to_stdstream", None):
        worker.print_to_stdstream = lambda data, *rest, **named: show(data | {"is_err": True}, *rest, **named)
