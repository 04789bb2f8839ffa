"""Validates arguments against a tool's schema, using the draft that the schema declares.

A server's tools are not checked here. A rib's schema that cannot be evaluated (it is invalid, names a
remote `$ref`, or takes too long) never blocks a call or the host: the tool validates its own arguments.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import cache
from itertools import islice
from typing import Any

from jsonschema import ValidationError, validators
from jsonschema.exceptions import best_match
from jsonschema.protocols import Validator
from referencing import Registry

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal

BUDGET_SECONDS = 0.2
FINAL_BUDGET_SECONDS = 5
"""The budget when a timeout counts as a failure."""
Keyword = Callable[[Any, Any, Any, Any], Iterable[ValidationError] | None]

_DRAFTS = {
    "json-schema.org/draft-04/schema": validators.Draft4Validator,
    "json-schema.org/draft-06/schema": validators.Draft6Validator,
    "json-schema.org/draft-07/schema": validators.Draft7Validator,
    "json-schema.org/draft/2019-09/schema": validators.Draft201909Validator,
    "json-schema.org/draft/2020-12/schema": validators.Draft202012Validator,
}


class _CurrentCheck:
    """The check in progress. Checks never overlap, since they never wait."""

    deadline = 0.0


def _check_deadline() -> None:
    if time.monotonic() > _CurrentCheck.deadline:
        raise TimeoutError


def _matches(pattern: str, text: str) -> bool:
    import regex  # Unlike `re`, it can be stopped, and it knows `\p{…}` as JSON Schema's patterns do.

    return regex.search(pattern, text, timeout=BUDGET_SECONDS) is not None


def _pattern(validator: Any, pattern: str, value: object, schema: Json) -> Iterator[ValidationError]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(
    validator: Any, patterns: Json, value: object, schema: Json
) -> Iterator[ValidationError]:
    for name, inner in value.items() if isinstance(value, dict) else ():
        for pattern in patterns:
            if _matches(pattern, name):
                yield from validator.descend(inner, patterns[pattern], path=name)


def _unique_items(validator: Any, wanted: object, value: object, schema: Json) -> Iterator[ValidationError]:
    """Replaces the library's check, which compares every pair."""
    seen = set()
    for count, item in enumerate(value if wanted and isinstance(value, list) else ()):
        _check_deadline()
        seen.add(_hashable(item))
        if len(seen) == count:
            yield ValidationError(f"{value!r} has non-unique elements")
            return


def _hashable(value: object) -> object:
    """A key that follows JSON Schema's equality: 1 equals 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, _hashable(inner)) for key, inner in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    return (bool, value) if isinstance(value, bool) else value


def _bounded(name: str, keyword: Keyword) -> Keyword:
    def check(validator: Any, rule: Any, value: Any, schema: Json) -> Iterable[ValidationError] | None:
        _check_deadline()
        if name == "additionalProperties" and isinstance(value, dict) and "patternProperties" in schema:
            patterns = schema["patternProperties"]
            value = {
                key: inner for key, inner in value.items() if not any(_matches(p, key) for p in patterns)
            }
            schema = {"properties": schema.get("properties", {})}
        elif name == "multipleOf" and validator.is_type(value, "number"):
            rule, value = Decimal(str(rule)), Decimal(str(value))  # In floats 19.99 is no multiple of 0.01.
        return keyword(validator, rule, value, schema)

    return check


@cache
def _guarded(draft: Any) -> Any:
    ours = {"pattern": _pattern, "patternProperties": _pattern_properties, "uniqueItems": _unique_items}
    keywords = draft.VALIDATORS | ours
    return validators.extend(draft, {name: _bounded(name, keyword) for name, keyword in keywords.items()})  # type: ignore[no-untyped-call]


def _without_dialect(schema: Any) -> Any:
    """Remove every `$schema`, which would switch the library back to its own keywords with no time limit."""
    if isinstance(schema, list):
        return [_without_dialect(inner) for inner in schema]
    if not isinstance(schema, dict):
        return schema
    kept = ((key, inner) for key, inner in schema.items() if key != "$schema" or not isinstance(inner, str))
    return {key: inner if key in ("const", "enum") else _without_dialect(inner) for key, inner in kept}


def _compile(schema: Any) -> Validator | None:
    try:
        draft: Any = validators.Draft202012Validator
        if "$schema" in schema:
            draft = _DRAFTS[schema["$schema"].partition("://")[2].rstrip("#")]
        draft.check_schema(schema, format_checker=None)
        # An empty registry fetches nothing.
        validator: Validator = _guarded(draft)(_without_dialect(schema), registry=Registry())
    except Exception:
        return None
    return validator


class ArgumentValidator:
    """The check for one schema."""

    def __init__(self, schema: object) -> None:
        self._validator = _compile(schema)

    def _errors(self, value: object, seconds: float) -> list[ValidationError] | None:
        """None if the schema cannot be evaluated."""
        if self._validator is None:
            return None
        _CurrentCheck.deadline = time.monotonic() + seconds
        try:
            return list(islice(self._validator.iter_errors(value), 5))  # type: ignore[arg-type]
        except Exception:
            return None

    def check(self, tool: str, arguments: Json) -> None:
        if errors := self._errors(arguments, BUDGET_SECONDS):
            message = f"The arguments do not fit the schema of {tool}: {_describe_all(errors)}."
            raise Refusal("bad_arguments", message, "Correct them and call again.")

    def faults(self, value: object) -> str:
        """Describe what is wrong with a value, or return "". A schema that cannot be evaluated fails it."""
        errors = self._errors(value, FINAL_BUDGET_SECONDS)
        return "the schema cannot be evaluated" if errors is None else _describe_all(errors)


def _describe_all(errors: list[ValidationError]) -> str:
    return "; ".join(_describe(best_match([error])) for error in errors)


def _describe(error: ValidationError) -> str:
    message = error.message if len(error.message) < 300 else f"{error.message[:100]} … {error.message[-150:]}"
    place = ".".join(map(str, error.absolute_path))[:200]
    return f"{place}: {message}" if place else message
