"""Whether what a server samples is what the trainer takes it for: the same distribution, from the same weights."""

import logging
from collections import OrderedDict

from kernelbench_env.inference.servers import InferenceServer
from kernelbench_env.settings import EnvSettings

logger = logging.getLogger(__name__)

# Atropos's example trainer loads new weights every third step by default.
_STEPS_BETWEEN_LOADS = 3
_SURE_LOGPROB = -0.01
_REMEMBERED_LOGPROBS = 64


async def check_logprobs(server: InferenceServer, settings: EnvSettings) -> None:
    """A trainer's logprobs are taken after the temperature, and over the whole vocabulary."""
    off = {"top_p": 1, "top_k": 0}
    if cuts := {name: value for name, value in off.items() if getattr(settings, name) != value}:
        logger.warning(
            "Sampling with %s leaves out tokens that the trainer counts, so the samples do not follow its logprobs, "
            "and its gradient is biased. Pass %s.",
            " and ".join(f"{name} {getattr(settings, name):g}" for name in cuts),
            " ".join(f"--env.{name} {value}" for name, value in cuts.items()),
        )
    # The one token that top_k 1 leaves is certain, if the server reports the distribution that it samples from.
    if settings.temperature != 1 and await server.open_question(temperature=1, top_k=1) != 0:
        logger.warning(
            "%s reports logprobs before the temperature of %g, and the trainer computes them after it, so its "
            "importance ratios will be wrong. Start vLLM with `--logprobs-mode processed_logprobs`, or pass "
            "--env.temperature 1.",
            server.connection.url,
            settings.temperature,
        )


class WeightWatch:
    """Notices a server whose weights stay the same while the trainer's steps go up.

    A model's name says nothing, since full weights are replaced under the old one. So it compares a fixed prompt's
    logprob. Batching makes that flicker among a few values, but once the weights have moved, no old value comes back.
    """

    def __init__(self, server: InferenceServer, settings: EnvSettings) -> None:
        self._server = server
        # The API counts a step when the trainer takes its batch, and it can take two queues' worth before it trains.
        self._patience = 2 * settings.max_batches_offpolicy + _STEPS_BETWEEN_LOADS + 1
        self._first_seen: OrderedDict[float, int] = OrderedDict()
        self._warned_at = 0

    async def check(self, step: int) -> None:
        logprob = await self._server.open_question(temperature=0)
        if logprob is None or logprob > _SURE_LOGPROB:  # rounding would hide a change in that
            return
        since = self._first_seen.setdefault(logprob, step)
        self._first_seen.move_to_end(logprob)
        if len(self._first_seen) > _REMEMBERED_LOGPROBS:
            self._first_seen.popitem(last=False)
        if step - max(since, self._warned_at) >= self._patience:
            self._warned_at = step
            logger.error(
                "THE SAMPLED MODEL IS NOT CHANGING. The trainer went from step %d to step %d, but %s at %s gives a "
                "fixed prompt exactly the same logprob. New weights are not reaching it. For LoRA, start vLLM with "
                "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and look for a failed load in the trainer's "
                "log. `kernelbench-env train` sets this up.",
                since,
                step,
                self._server.models.newest,
                self._server.connection.url,
            )
