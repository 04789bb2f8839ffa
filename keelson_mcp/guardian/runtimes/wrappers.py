"""Finds the commands that a shell script, `env` or a similar wrapper would start. Nothing is run.

It is not a shell. It takes every branch and drops words that it cannot evaluate, so a command that
it misses is denied what it needs and the denial says so.
"""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
# Maps each program that runs the rest of its arguments to its options that take a value.
_PREFIXES = {
    "env": ("-u", "--unset", "-C", "--chdir"),
    "exec": ("-a",),
    "nice": ("-n",),
    "nohup": (),
    "setsid": (),
    "stdbuf": ("-i", "-o", "-e"),
    "timeout": ("-k", "-s"),
}
_KEYWORDS = {"if", "then", "elif", "else", "while", "until", "do", "!", "{", "export", "local", "readonly"}
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(?:(\w+|[@*])|\{(\w+)(?::?-([^{}]*))?\})")
_SUBSTITUTION = re.compile(r"\$\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|`[^`]*`|\$\{(?:0|BASH_SOURCE)%/\*\}")
_WORD = r"""(?:[^\s;&|()<>'"\\]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+"""
_TOKEN = re.compile(rf"#[^\n]*|\d*[<>]+&?[ \t]*{_WORD}|(?P<end>[\n;&|()])|(?P<word>{_WORD})", re.DOTALL)
_UNKNOWN = "\x01"
_MAX_WORD = 1 << 14


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    cwd: Path
    env: Mapping[str, str] = field(repr=False)


def unwrap(command: Command) -> Command | None:
    """The command that `env`, `nice` or the like runs."""
    name, *words = command.argv
    if (valued := _PREFIXES.get(name := os.path.basename(name))) is None:
        return None
    cwd, env = command.cwd, dict(command.env)
    while words:
        word = words.pop(0)
        if name == "env" and word == "-S" and words:
            words[:1] = words[0].split()
        elif word in valued and words:
            value = words.pop(0)
            cwd /= value if word in ("-C", "--chdir") else ""
        elif word.startswith("--chdir="):
            cwd /= word.partition("=")[2]
        elif assigned := _ASSIGNMENT.fullmatch(word):
            env[assigned[1]] = assigned[2]
        elif not word.startswith("-") and not (name == "timeout" and word[:1].isdigit()):
            return Command((word, *words), cwd, env)
    return None


def inline_text(command: Command) -> tuple[str, Command] | None:
    """What a shell is given with `-c`, and a command that holds the text's `$0`, `$1` and so on."""
    for index, word in enumerate(command.argv[1:-1], 1):
        if re.fullmatch(r"-[a-z]*c[a-z]*", word):
            return command.argv[index + 1], replace(command, argv=command.argv[index + 2 :] or ("sh",))
    return None


def commands_in(text: str, shell: Command) -> Iterator[Command]:
    """Each simple command, in the folder and with the variables that the text has set by then."""
    cwd, env = shell.cwd, {**shell.env, **{str(n): word for n, word in enumerate(shell.argv)}}
    env["_own_folder"] = str((cwd / shell.argv[0]).parent)
    for written in _split(_SUBSTITUTION.sub(_substitute, text.replace("\\\n", ""))):
        words: list[str] = []
        for word in written:
            if word in ("$@", "$*", "${@}"):
                words += shell.argv[1:]
            elif words or word not in _KEYWORDS:
                word = _expand(word, {**env, "PWD": str(cwd)})
                if not words and (assigned := _ASSIGNMENT.fullmatch(word)):
                    if _UNKNOWN not in assigned[2] or assigned[1] not in env:
                        env[assigned[1]] = assigned[2]
                else:
                    words.append(word)
        if words[:1] == ["cd"]:
            cwd /= words[-1] if words[1:] else env.get("HOME", "")
        elif words and _UNKNOWN not in words[0]:
            if words[0] in (".", "source") and words[-1].endswith("bin/activate"):
                env["PATH"] = f"{(cwd / words[-1]).parent}:{env.get('PATH', '')}"
            yield Command(tuple(word for word in words if _UNKNOWN not in word), cwd, dict(env))


def _substitute(found: re.Match[str]) -> str:
    """Scripts find their own folder in many ways, and nearly all of them name `dirname` and `$0`."""
    text = found[0]
    if not text.startswith("${") and not ("dirname" in text and re.search(r"\$\{?(0|BASH_SOURCE)", text)):
        return _UNKNOWN
    return "${_own_folder}" + "/.." * text.count("/..")


def _split(text: str) -> Iterator[Sequence[str]]:
    words: list[str] = []
    for token in _TOKEN.finditer(text + "\n"):
        if token["word"]:
            words += shlex.split(token["word"])
        elif token["end"] and words:
            yield words
            words = []


def _expand(word: str, env: Mapping[str, str]) -> str:
    def value(found: re.Match[str]) -> str:
        return env.get(found[1] or found[2]) or (_expand(found[3], env) if found[3] else _UNKNOWN)

    expanded = _VARIABLE.sub(value, re.sub(r"(^|(?<=[=:]))~(?=/|$)", "${HOME}", word))
    return expanded if len(expanded) < _MAX_WORD else _UNKNOWN
