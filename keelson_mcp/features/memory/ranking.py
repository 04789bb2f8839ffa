"""Chooses the memories that a search returns. Embeddings select them, and word matches reorder them.

A word match displaces a semantic match only if few entries hold the word and the embedding missed them.
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from keelson_mcp.embeddings import score_fusion
from keelson_mcp.embeddings.score_fusion import Hit
from keelson_mcp.features.memory.entries import DAY, Entry

HALF_LIFE_DAYS = 90
AGE_WEIGHT = 0.1
"""The most that age takes from a score: an old entry that answers the query beats a new one that does not."""
NEARLY_UNIQUE = 5
"""If more entries than this hold a rare word, it counts only if the best BM25 match is among them."""


def age_weight(entry: Entry, now: float) -> float:
    """The factor for an entry's relevance. An instruction does not age."""
    days = 0 if entry.standing == "instruction" else max(0, now - entry.updated) / DAY
    return float(1 - AGE_WEIGHT * (1 - 0.5 ** (days / HALF_LIFE_DAYS)))


@dataclass(frozen=True, slots=True)
class Evidence:
    bm25: Mapping[str, float]
    cosines: Mapping[str, float] | None = None
    """None without the model."""
    foreign: float = 0
    whole: Set[str] = frozenset()
    """The entries that hold every word of the query, if they are few."""
    rare: Sequence[Set[str]] = ()
    """For each of the query's words that few entries hold, those entries."""

    def pool(self, size: int) -> list[str]:
        """The entries that could be chosen: the best `size`, and those with strong words."""
        best = (hit.id for hit in score_fusion.best(self._scores(0), size))
        return list({*best, *self.whole}.union(*self.rare))

    def choose(self, weights: Mapping[str, float], limit: int) -> list[Hit]:
        """The best of the entries that have a weight, by which their scores are multiplied."""
        meaning, fused = self._scores(0), self._scores(score_fusion.LEXICAL_WEIGHT)
        meaning = {id: meaning.get(id, 0) * weight for id, weight in weights.items()}
        one_word = len(self.rare) == 1
        bonus = 1 if one_word else score_fusion.LEXICAL_WEIGHT
        fused = {id: (fused.get(id, 0) + bonus * (id in self.whole)) * weights[id] for id in weights}

        def ranked(ids: Set[str]) -> list[str]:
            return sorted(ids & weights.keys(), key=lambda id: (-fused[id], id))

        places = max(limit, 2)  # A single place goes to the better of the two kinds of evidence.
        nearest = [hit.id for hit in score_fusion.best(meaning, places)]
        strong = ranked(self.whole) if one_word else []
        top = {hit.id for hit in score_fusion.best({id: self.bm25.get(id, 0) for id in weights}, 1)}
        for holders in (self.whole, *sorted(self.rare, key=len)):
            is_strong = len(holders) <= NEARLY_UNIQUE or top <= holders
            if is_strong and len(strong) < places // 2 and holders.isdisjoint(strong + nearest):
                strong += ranked(holders)[:1]
        chosen = list(dict.fromkeys(strong + nearest))[:places]
        return score_fusion.best({id: fused[id] for id in chosen}, limit)

    def _scores(self, weight: float) -> dict[str, float]:
        if self.cosines is None:
            return score_fusion.shares(self.bm25)
        return score_fusion.scores(self.cosines, self.bm25, self.foreign, weight)
