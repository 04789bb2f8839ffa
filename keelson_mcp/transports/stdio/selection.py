"""The options of `keelson-mcp stdio`, which select what a client is served. Standard library only."""

from collections import namedtuple

# Importing `typing` for its NamedTuple would slow the shim's start.
Selection = namedtuple("Selection", ("only", "agent", "profile"), defaults=(None, None, None))
EVERYTHING = Selection()


def parse(arguments: list[str]) -> Selection | None:
    """Read `--NAME VALUE` and `--NAME=VALUE`. None means that the arguments are invalid."""
    given, words = {}, iter(arguments)
    for word in words:
        option, equals, value = word.partition("=")
        name, value = option.removeprefix("--"), value if equals else next(words, "")
        if name == option or name not in Selection._fields or name in given or value[:1] in ("", "-"):
            return None
        given[name] = value
    return Selection(**given)
