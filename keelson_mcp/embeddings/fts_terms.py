"""Splits text into FTS5 terms. A term has no punctuation, so a query is never parsed as FTS5 syntax."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import regex

MAX_QUERY_TERMS = 64
MAX_QUERY_CHARACTERS = 4000

_ACCENTS = re.compile("[\u0300-\u036f\ufe00-\ufe0f]")
_STROKES = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe"})
_CAMEL_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_ASCII_WORD = re.compile(r"()([A-Za-z0-9]+)")
_STOP_WORDS = re.compile(
    "a|about|am|an|and|any|are|as|at|be|by|can|could|did|do|does|for|from|had|has|have|how|i|if|in|is|it|its|"
    "me|my|of|on|or|our|please|s|should|so|some|t|that|the|their|there|these|this|to|us|was|we|were|what|"
    "when|where|which|who|why|will|with|would|you|your"
)


@cache
def _any_word() -> "regex.Pattern[str]":
    import regex

    letter = r"[\p{L}\p{N}\p{M}]"
    unspaced = r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
    return regex.compile(f"([{letter}&&{unspaced}]+)|([{letter}--{unspaced}]+)", regex.V1)


def terms(text: str) -> Iterator[str]:
    """Words without case or accents. `camelCase` gives itself and its parts.

    Scripts that put no space between words give each character and each pair of neighbours.
    """
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFKD", text)))
    for run, word in (_ASCII_WORD if text.isascii() else _any_word()).findall(text):
        if run:
            yield from run
            yield from (run[at : at + 2] for at in range(len(run) - 1))
        elif word.isascii() and word.islower():
            yield word
        else:
            parts = _CAMEL_BOUNDARY.split(word)
            yield from (each.casefold().translate(_STROKES) for each in dict.fromkeys([word, *parts]))


def query_terms(query: str) -> list[str]:
    """The distinct terms of a query, without English stop words unless it has nothing else."""
    every = list(dict.fromkeys(terms(query[:MAX_QUERY_CHARACTERS])))
    return ([term for term in every if not _STOP_WORDS.fullmatch(term)] or every)[:MAX_QUERY_TERMS]


def foreign_share(wanted: list[str]) -> float:
    """How many of these terms are not in the Latin alphabet, from 0 to 1."""
    return sum(not term.isascii() for term in wanted) / max(len(wanted), 1)


def any_of(wanted: Iterable[str]) -> str:
    """The FTS5 expression that matches any of these terms."""
    return " OR ".join(f'"{term}"' for term in wanted)


def typed_words(query: str) -> list[tuple[str, ...]]:
    """The terms of each word as it was typed, so that `ERR_CONN_RESET` or `v2.14` stays together."""
    typed = dict.fromkeys(query[:MAX_QUERY_CHARACTERS].split())
    found = dict.fromkeys(tuple(terms(word))[:MAX_QUERY_TERMS] for word in typed)
    return [word for word in found if not all(map(_STOP_WORDS.fullmatch, word))][:MAX_QUERY_TERMS]


def all_of(wanted: Iterable[str]) -> str:
    return " AND ".join(f'"{term}"' for term in wanted)


def phrase(wanted: Sequence[str]) -> str:
    """These terms in a row. Characters and their pairs are not indexed in a row, so any order matches."""
    return f'"{" ".join(wanted)}"' if all(map(str.isascii, wanted)) else all_of(wanted)


def spaced(name: str) -> str:
    """An identifier as the words that it is made of."""
    return re.sub(r"[-_.\s]+", " ", _CAMEL_BOUNDARY.sub(" ", name)).strip()
