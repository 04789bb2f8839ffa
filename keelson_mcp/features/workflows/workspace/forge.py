"""The `forge` program of shell nodes: `gh`, plus the pull request verbs that Keelson's workflows call.

It runs as a script inside a run's sandbox, so it uses only the standard library. `gh` makes every request,
and so owns the login and the choice of repository. A verb prints nothing until it has the whole answer.
"""

import getopt
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn
from urllib.parse import quote, urlsplit

Options = dict[str, str]

_COMMENTS = "nodes { databaseId body author { login } } pageInfo { hasNextPage endCursor }"
_THREADS = f"""
query($owner: String!, $name: String!, $number: Int!, $cursor: String) {{
  repository(owner: $owner, name: $name) {{
    pullRequest(number: $number) {{
      reviewThreads(first: 100, after: $cursor) {{
        nodes {{
          id isResolved path line
          comments(first: 100) {{ {_COMMENTS} }}
          lastComment: comments(last: 1) {{ nodes {{ author {{ login }} }} }}
        }}
        pageInfo {{ hasNextPage endCursor }}
      }}
    }}
  }}
}}"""
_MORE_COMMENTS = f"""
query($id: ID!, $cursor: String) {{
  node(id: $id) {{
    ... on PullRequestReviewThread {{ comments(first: 100, after: $cursor) {{ {_COMMENTS} }} }}
  }}
}}"""
_RESOLVE = "mutation($id: ID!) { resolveReviewThread(input: {threadId: $id}) { thread { id isResolved } } }"
_REVIEW_FIELDS = ("author", "authorAssociation", "body", "id", "state", "submittedAt")
_GITHUB_COMMANDS = ("api", "auth", "caps", "issue", "label", "pr", "release", "repo", "run", "workflow")
"""These are not passed to an unrelated program named forge, such as Foundry's."""
_SHORT_OPTIONS = {"-R": "--repo", "-q": "--jq"}
_TERMINAL_VARIABLES = ("GH_FORCE_TTY", "CLICOLOR_FORCE")
"""With these, gh would colour the JSON that is parsed here."""


class UsageError(Exception):
    pass


class RequestError(Exception):
    """`status` is None if GitHub did not answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def forbidden(self) -> bool:
        """GitHub also answers 403 for a rate limit, which says nothing about the resource."""
        return self.status == 403 and not re.search("rate limit|abuse", str(self), re.IGNORECASE)


def _gh(*words: str, stdin: bytes = b"", **variables: str) -> subprocess.CompletedProcess[bytes]:
    env = {name: value for name, value in os.environ.items() if name not in _TERMINAL_VARIABLES}
    return subprocess.run(["gh", *words], input=stdin, env=env | variables, capture_output=True)


def _complaint(done: subprocess.CompletedProcess[bytes]) -> str:
    return done.stderr.decode(errors="replace").strip() or f"gh exited with code {done.returncode}."


def _view(selector: str, options: Options, *flags: str) -> bytes:
    repo = [f"--repo={options['--repo']}"] if "--repo" in options else []
    done = _gh("pr", "view", *repo, *flags, "--", selector)
    if done.returncode:
        raise RequestError(_complaint(done))
    return done.stdout


class PullRequest:
    def __init__(self, selector: str, options: Options) -> None:
        found = json.loads(_view(selector, options, "--json=url,baseRefName"))
        url = urlsplit(found["url"])
        self.owner, self.name, _, number = url.path.split("/")[-4:]
        self.host, self.number, self.base = url.netloc, int(number), found["baseRefName"]
        self.repository = f"repos/{self.owner}/{self.name}"
        self.path = f"{self.repository}/pulls/{number}"

    def _request(self, path: str, body: bytes | None = None) -> tuple[Any, str]:
        """The reply and its headers. Values travel in a JSON body, where gh expands nothing."""
        post = () if body is None else ("--method=POST", "--input=-")
        done = _gh("api", "--include", *post, path, stdin=body or b"", GH_HOST=self.host)
        headers, _, reply = done.stdout.decode(errors="replace").partition("\r\n\r\n")
        if done.returncode:
            status = re.match(r"HTTP/\S+ (\d+)", headers)
            raise RequestError(f"{path}: {_complaint(done)}", int(status[1]) if status else None)
        return json.loads(reply), headers

    def request(self, path: str, body: bytes | None = None) -> Any:
        return self._request(path, body)[0]

    def graphql(self, query: str, **variables: object) -> Any:
        return self.request("graphql", json.dumps({"query": query, "variables": variables}).encode())

    def listed(self, path: str) -> Iterator[Any]:
        """The items of a REST list, over all its pages."""
        items, headers = self._request(f"{path}?per_page=100")
        yield from items
        while link := re.search(r'^link:.*<([^>]+)>; rel="next"', headers, re.IGNORECASE | re.MULTILINE):
            try:
                items, headers = self._request(link[1])
            except RequestError as error:  # Without its status, or a 404 could pass for an empty list.
                raise RequestError(str(error)) from error
            yield from items


def _nodes(connection: Any, after: Callable[[str], Any]) -> Iterator[Any]:
    """The nodes of a GraphQL connection, given its first page and a way to get the next."""
    yield from connection["nodes"]
    while connection["pageInfo"]["hasNextPage"]:
        connection = after(connection["pageInfo"]["endCursor"])
        yield from connection["nodes"]


def _protection_checks(pr: PullRequest) -> list[str]:
    branch = f"{pr.repository}/branches/{quote(pr.base, safe='')}"
    try:
        required = pr.request(f"{branch}/protection/required_status_checks")
    except RequestError as error:
        if error.status != 404 and not error.forbidden:
            raise
        required = _branch_summary(pr, branch)
    return [*required.get("contexts", ()), *(check["context"] for check in required.get("checks", ()))]


def _branch_summary(pr: PullRequest, branch: str) -> Any:
    """Only admins may read a branch's protection, but the branch itself names its checks to any reader."""
    try:
        return pr.request(branch).get("protection", {}).get("required_status_checks", {})
    except RequestError as error:
        if error.status != 404:
            raise
        return {}


def _ruleset_checks(pr: PullRequest) -> list[str]:
    try:
        rules = list(pr.listed(f"{pr.repository}/rules/branches/{quote(pr.base, safe='')}"))
    except RequestError as error:
        if error.status != 404 and not error.forbidden:
            raise
        return []  # Any reader may list the rules, so this server or this plan has no rulesets.
    return [
        check["context"]
        for rule in rules
        if rule["type"] == "required_status_checks"
        for check in rule["parameters"]["required_status_checks"]
    ]


def required_checks(selector: str, options: Options) -> bytes:
    pr = PullRequest(selector, options)
    names = {*_protection_checks(pr), *_ruleset_checks(pr)}
    return "".join(f"{name}\n" for name in sorted(names)).encode()


def threads(selector: str, options: Options) -> bytes:
    pr = PullRequest(selector, options)

    def page(cursor: str | None) -> Any:
        reply = pr.graphql(_THREADS, owner=pr.owner, name=pr.name, number=pr.number, cursor=cursor)
        return reply["data"]["repository"]["pullRequest"]["reviewThreads"]

    def with_all_comments(thread: Any) -> Any:
        def more(cursor: str) -> Any:
            return pr.graphql(_MORE_COMMENTS, id=thread["id"], cursor=cursor)["data"]["node"]["comments"]

        return thread | {"comments": {"nodes": list(_nodes(thread["comments"], more))}}

    wanted = (t for t in _nodes(page(None), page) if not ("--unresolved" in options and t["isResolved"]))
    return _json_line([*map(with_all_comments, wanted)])


def reply(selector: str, options: Options) -> bytes:
    comment = _required(options, "--comment")
    if not re.fullmatch("[0-9]+", comment):
        raise UsageError(f"--comment takes a comment's databaseId, not {comment!r}.")
    if ("--body" in options) == ("--body-file" in options):
        raise UsageError("Give one of --body and --body-file.")
    text = os.fsencode(options["--body"]) if "--body" in options else _read(options["--body-file"])
    body = _json_line({"body": text.decode(errors="replace")})
    pr = PullRequest(selector, options)
    return _json_line(pr.request(f"{pr.path}/comments/{comment}/replies", body))


def resolve_thread(selector: str, options: Options) -> bytes:
    thread = _required(options, "--thread")
    return _json_line(PullRequest(selector, options).graphql(_RESOLVE, id=thread))


def reviews(selector: str, options: Options) -> bytes:
    if unknown := set(options.get("--json", "body").split(",")).difference(_REVIEW_FIELDS):
        raise UsageError(f"A review has no field {min(unknown)!r}. It has {', '.join(_REVIEW_FIELDS)}.")
    # gh reads every page before it filters, and has a jq of its own.
    return _view(selector, options, "--json=reviews", f"--jq=.reviews // [] | {options.get('--jq') or '.'}")


def review_batch(selector: str, options: Options) -> bytes:
    body = _read(_required(options, "--input"))
    try:
        json.loads(body)
    except ValueError as error:  # For an empty file, GitHub would open a pending review.
        raise UsageError(f"{options['--input']} is not JSON: {error}.") from error
    pr = PullRequest(selector, options)
    return _json_line(pr.request(f"{pr.path}/reviews", body))


def _required(options: Options, name: str) -> str:
    if not options.get(name):
        raise UsageError(f"{name} is required.")
    return options[name]


def _read(path: str) -> bytes:
    try:
        with open(0 if path == "-" else path, "rb") as file:
            return file.read()
    except OSError as error:
        raise UsageError(f"{path!r} cannot be read: {error.strerror}.") from error


def _json_line(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="replace") + b"\n"


class Verb(NamedTuple):
    run: Callable[[str, Options], bytes]
    options: tuple[str, ...]
    """Its long options, as `getopt` takes them."""
    usage: str


_PR_VERBS = {
    "required-checks": Verb(required_checks, (), "N"),
    "threads": Verb(threads, ("unresolved",), "N [--unresolved]"),
    "reply": Verb(
        reply,
        ("thread=", "comment=", "body=", "body-file="),
        "N [--thread ID] --comment ID (--body TEXT | --body-file FILE)",
    ),
    "resolve-thread": Verb(resolve_thread, ("thread=",), "N --thread ID"),
    "reviews": Verb(reviews, ("json=", "jq="), "N [--json FIELDS] [-q JQ]"),
    "review-batch": Verb(review_batch, ("input=",), "N --input FILE"),
}


def _parse(words: list[str], short: str, long: Sequence[str]) -> tuple[Options, list[str]]:
    """Not argparse, which would take a `--body` that starts with a dash for an option."""
    try:
        pairs, operands = getopt.gnu_getopt(words, short, list(long))
    except getopt.GetoptError as error:
        raise UsageError(f"{error}.") from error
    return {_SHORT_OPTIONS.get(name, name): value for name, value in pairs}, operands


def _caps(words: list[str]) -> bytes:
    options, operands = _parse(words, "", ["require="])
    if operands:
        raise UsageError(f"{operands[0]!r} is not an option.")
    return b"" if options else b"github\n"


def _pr(verb: Verb, words: list[str]) -> bytes:
    options, operands = _parse(words, "R:q:" if "jq=" in verb.options else "R:", ["repo=", *verb.options])
    if len(operands) != 1 or not operands[0]:  # For a blank, gh would choose the current branch's.
        raise UsageError("Name one pull request.")
    return verb.run(operands[0], options)


def _fail(code: int, message: str) -> NoReturn:
    print(f"forge: {message}", file=sys.stderr)
    sys.exit(code)


def _callers_forge(words: list[str]) -> str | None:
    """The next forge on the PATH, if the command is meant for it. One that knows `caps` has all the verbs."""
    own, folders = os.path.dirname(os.environ.pop("KEELSON_FORGE", "")), os.get_exec_path()
    later = folders[folders.index(own) + 1 :] if own and own in folders else []
    other = shutil.which("forge", path=":".join(folder for folder in later if folder != own))
    if other and words and words[0] in _GITHUB_COMMANDS:
        asked = subprocess.run([other, "caps"], stdin=subprocess.DEVNULL, capture_output=True)
        return None if asked.returncode else other
    return other


def _become(program: str, words: list[str]) -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that.
    os.execvp(program, [program, *words])


def main(words: list[str]) -> None:
    if other := _callers_forge(words):
        _become(other, words)
    usage = "caps [--require CAP]"
    try:
        match words:
            case ["caps", *rest]:
                output = _caps(rest)
            case ["pr", name, *rest] if name in _PR_VERBS:
                usage = f"pr {name} {_PR_VERBS[name].usage} [-R OWNER/REPO]"
                output = _pr(_PR_VERBS[name], rest)
            case _:
                _become("gh", words)
    except UsageError as error:
        _fail(2, f"{error}\nUsage: forge {usage}")
    except RequestError as error:
        _fail(1, str(error))
    except FileNotFoundError:
        _fail(127, "gh is not on the caller's PATH. Install the GitHub CLI.")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        _fail(1, f"The reply is not what GitHub's API gives ({type(error).__name__}: {error}).")
    sys.stdout.buffer.write(output)


if __name__ == "__main__":
    main(sys.argv[1:])
