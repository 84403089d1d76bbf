"""The models that a server lists, and which of them holds a trainer's newest weights."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelbench_env.settings.inference import DEFAULT_MODEL


@dataclass(frozen=True)
class Card:
    name: str
    weights: str
    """The Hub name or folder that it was loaded from."""
    parent: str | None
    """For a LoRA adapter, the model under it."""
    context_tokens: int | None

    @classmethod
    def read(cls, card: Mapping[str, Any]) -> "Card":
        context = card.get("max_model_len") or (card.get("meta") or {}).get("n_ctx")
        return cls(card["id"], card.get("root") or card["id"], card.get("parent"), context)


class Models:
    """vLLM lists adapters in the order in which they were loaded. Their names and dates say nothing of that."""

    def __init__(self, wanted: str | None, cards: list[Card]) -> None:
        self._listed = {card.name: card for card in cards}
        bases = [card.name for card in cards if not card.parent]
        self.chosen = wanted or (bases[0] if len(bases) == 1 else DEFAULT_MODEL)
        card = self._listed.get(self.chosen, Card(self.chosen, self.chosen, None, None))
        self.base = self._listed.get(card.parent or "", card)
        self._foreign = set(cards)
        self._trained: list[Card] = []

    @property
    def newest(self) -> str:
        return self._trained[-1].name if self._trained else self.chosen

    def serves(self, name: str) -> bool:
        return name == self.chosen or name in self._listed

    def adopt(self) -> None:
        """Takes the adapters that were loaded before the start for the trainer's too."""
        self._foreign.clear()

    def update(self, cards: list[Card]) -> None:
        self._listed = {card.name: card for card in cards}
        self._foreign &= set(cards)
        adapters = [card for card in cards if card.parent == self.base.name and card not in self._foreign]
        # One that is loaded again from a new folder keeps its place in the list, but is the newest.
        kept = [card for card in self._trained if card in adapters]
        self._trained = kept + [card for card in adapters if card not in kept]

    def complaint(self) -> str | None:
        """Not an error in itself: llama.cpp answers to any name, and hosted APIs to aliases."""
        if not self._listed or self.chosen in self._listed:
            return None
        nearest = ", ".join(difflib.get_close_matches(self.chosen, self._listed, n=10, cutoff=0))
        return f"does not list the model {self.chosen}. Set --openai.model_name to one that it serves: {nearest}"
