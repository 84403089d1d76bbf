"""What the episodes of one problem earn together: ties between their speeds, and credit across their turns."""

import itertools
import statistics
from collections.abc import Sequence

from kernelbench_env.rewards import RewardContext
from kernelbench_env.rollout.episode import Turn, paid
from kernelbench_env.rollout.ties import tie_speeds
from kernelbench_env.settings import EnvSettings
from kernelbench_env.system.tasks import run_all
from kernelbench_env.verdict import Status, Verdict


async def tied_rewards(episodes: Sequence[Sequence[Turn]], settings: EnvSettings) -> list[list[float | None]]:
    """Each episode's rewards by turn, once speeds within the timing noise are tied."""
    tied: list[list[float | None]] = [[None] * len(turns) for turns in episodes]
    by_turn = [
        [(episode, place) for episode, turn in enumerate(turns) if turn]
        for place, turns in enumerate(itertools.zip_longest(*episodes))
    ]
    # An episode's best may come from any turn, so that credit compares speeds across turns too.
    for places in [list(itertools.chain(*by_turn))] if settings.turn_credit == "best" else by_turn:
        turns = [episodes[episode][place] for episode, place in places]
        verdicts = tie_speeds([turn.verdict for turn in turns], settings)
        earned = await run_all(_tied_reward(*pair, settings) for pair in zip(turns, verdicts, strict=True))
        for (episode, place), value in zip(places, earned, strict=True):
            tied[episode][place] = value
    return tied


async def _tied_reward(turn: Turn, tied: Verdict, settings: EnvSettings) -> float | None:
    if turn.reward is None or tied == turn.verdict:  # the user's function may be slow
        return turn.reward
    context = RewardContext(turn.problem, turn.completion.text, turn.prompt.turn)
    return await paid(tied, settings, context, turn.length)


def credits(episodes: Sequence[Sequence[float | None]], settings: EnvSettings) -> list[list[float | None]]:
    """Each turn's credit, from each episode's rewards by turn. A turn without a reward gets none."""
    if settings.turn_credit == "best":
        return [[r if r is None else max(x for x in rewards if x is not None) for r in rewards] for rewards in episodes]

    # An unscored turn stands in with its siblings' mean, so that our failure costs the turns before it nothing.
    turns = range(max(map(len, episodes)))
    known = [[r for rewards in episodes for r in rewards[turn : turn + 1] if r is not None] for turn in turns]
    typical = [statistics.mean(rewards) if rewards else 0.0 for rewards in known]

    def discounted(rewards: Sequence[float | None]) -> list[float | None]:
        total, credited = 0.0, list(rewards)
        for turn, own in reversed(list(enumerate(rewards))):
            total = (typical[turn] if own is None else own) + settings.turn_discount * total
            credited[turn] = None if own is None else total
        return credited

    return [discounted(rewards) for rewards in episodes]


async def episode_rewards(episodes: Sequence[Sequence[Turn]], settings: EnvSettings) -> list[float | None]:
    """For a trainer that gives all of an episode's turns one reward: the first turn's credit.

    None if any turn has no reward, since it would be taught as good or as bad as the others were.
    """
    tied = await tied_rewards(episodes, settings)
    rewards = []
    for turns, own, credited in zip(episodes, tied, credits(tied, settings), strict=True):
        # Honest work in one turn must not pay for a cheat in another.
        cheats = [turn.earned for turn in turns if turn.verdict.status is Status.CHEATED and turn.earned is not None]
        rewards.append(min(cheats, default=credited[0] if own and None not in own else None))
    return rewards


def filled(rewards: Sequence[float | None]) -> list[float]:
    """None becomes the mean of the others, which is no advantage, for a trainer that cannot leave a sample out."""
    mean = statistics.mean([reward for reward in rewards if reward is not None] or [0.0])
    return [mean if reward is None else reward for reward in rewards]
