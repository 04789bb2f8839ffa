"""Search results, and the fusion of cosine and BM25 scores into one ranking."""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

LEXICAL_WEIGHT = 0.1
_LEAST_ASSUMED_COSINE = 0.3


class Hit(NamedTuple):
    id: str
    score: float


@dataclass(frozen=True, slots=True)
class Hits:
    hits: list[Hit]
    """Best first. A fused score is a cosine plus a little; a lexical one is a share of the best match's."""
    mode: Literal["fused", "lexical"]
    note: str = ""
    """Why the search was lexical or partial. Empty if it was complete."""

    @property
    def ids(self) -> list[str]:
        return [hit.id for hit in self.hits]


def fuse(
    cosines: Mapping[str, float], bm25: Mapping[str, float], limit: int, foreign: float = 0
) -> list[Hit]:
    """The best by cosine plus a tenth of normalised BM25."""
    return best(scores(cosines, bm25, foreign, LEXICAL_WEIGHT), limit)


def scores(
    cosines: Mapping[str, float], bm25: Mapping[str, float], foreign: float, weight: float
) -> dict[str, float]:
    """Each cosine, plus normalised BM25 times `weight`.

    Words count for more by the `foreign` share of the query, which an English model cannot read. A match
    with no vector yet is taken to be as near as its words suggest, so that new text is not buried.
    """
    weight += (1 - weight) * foreign
    assumed = max([_LEAST_ASSUMED_COSINE, *cosines.values()])
    fused = dict(cosines)
    for id, share in shares(bm25).items():
        fused[id] = cosines.get(id, assumed * share) + weight * share
    return fused


def lexical(bm25: Mapping[str, float], limit: int) -> list[Hit]:
    return best(shares(bm25), limit)


def best(scores: Mapping[str, float], limit: int) -> list[Hit]:
    return [Hit(*each) for each in heapq.nsmallest(limit, scores.items(), lambda each: (-each[1], each[0]))]


def partial_note(missing: int, things: str) -> str:
    if not missing:
        return ""
    return f"Indexing is not finished: {missing:,} of the {things} could be matched only by their words."


def shares(bm25: Mapping[str, float]) -> dict[str, float]:
    top = max(bm25.values(), default=0) or 1
    return {id: score / top for id, score in bm25.items()}
