"""A stand-in for GitHub's API, with one pull request. It gives two items a page, and fails when told to.

gh uses plain HTTP only for github.localhost, so this is a proxy for that name. It forwards nothing.
"""

import contextlib
import http.server
import json
import threading
from urllib.parse import parse_qs, urlsplit

TOKEN = "a-dummy-token"
PAGE = 2
REPO = "/repos/acme/app"
BRANCH = f"{REPO}/branches/release%2F1%23x"
PROTECTION = f"{BRANCH}/protection/required_status_checks"
RULES = f"{REPO}/rules/branches/release%2F1%23x"


def connection(items, cursor=None):
    start = int(cursor or 0)
    info = {"hasNextPage": start + PAGE < len(items), "endCursor": str(start + PAGE)}
    return {"nodes": items[start : start + PAGE], "pageInfo": info}


def comment(id, body, login):
    return {"databaseId": id, "body": body, "author": {"login": login}}


def checks_rule(*names):
    parameters = {"required_status_checks": [{"context": name} for name in names]}
    return {"type": "required_status_checks", "parameters": parameters}


class GitHub:
    def __init__(self):
        self.required = {"contexts": ["test", "lint"], "checks": [{"context": "test"}]}
        self.rules = [{"type": "deletion"}, checks_rule("test"), checks_rule("build (3.13)")]
        self.reviews = [{"body": f"review {n}", "author": {"login": "ann"}} for n in range(5)]
        self.comments = {f"T{n}": [comment(n * 10, f"remark {n}", "ann")] for n in range(1, 6)}
        self.comments["T5"] += [comment(50 + n, "more", "bob") for n in range(1, 5)]
        self.resolved = {"T1", "T2"}
        self.posted = []
        self.faults = {}
        """A status and a body for a request, by its `name`. A status of None drops the connection."""

    def answer(self, url, body):
        """The status, the body, and the URL of the next page."""
        page = int(parse_qs(url.query).get("page", ["1"])[0])
        name, reply = self._graphql(**body) if url.path == "/graphql" else (url.path, None)
        if fault := self.faults.get(name if page == 1 else f"{name} page {page}"):
            return *fault, None
        if reply:
            return 200, {"data": reply()}, None
        if name == PROTECTION:
            return 200, self.required, None
        if name == BRANCH:
            return 200, {"protection": {"required_status_checks": self.required}}, None
        if name == RULES:
            more = page * PAGE < len(self.rules) and f"http://{url.netloc}{RULES}?page={page + 1}"
            return 200, self.rules[(page - 1) * PAGE : page * PAGE], more
        if body and name == f"{REPO}/pulls/7/reviews":
            self.posted.append(body)
            self.reviews.append({"body": body["body"], "author": {"login": "me"}})
            return 200, {"id": 99}, None
        for comments in self.comments.values():
            if body and name == f"{REPO}/pulls/7/comments/{comments[0]['databaseId']}/replies":
                comments.append(comment(100, body["body"], "me"))
                return 201, {"id": 100}, None
        return 404, {"message": "Not Found"}, None

    def _graphql(self, query, variables):
        """The request's name, and a function that gives its data."""
        cursor = variables.get("cursor") or variables.get("endCursor")
        later = " later" if cursor else ""

        def pull(**fields):
            return {"repository": {"pullRequest": fields}}

        if "resolveReviewThread" in query:
            return "resolve", lambda: self._resolve(variables["id"])
        if "reviewThreads" in query:
            assert (variables["owner"], variables["name"], variables["number"]) == ("acme", "app", 7)
            threads = [*map(self._thread, self.comments)]
            return f"threads{later}", lambda: pull(reviewThreads=connection(threads, cursor))
        if "PullRequestReviewThread" in query:
            comments = self.comments[variables["id"]]
            return "comments later", lambda: {"node": {"comments": connection(comments, cursor)}}
        if "reviews(" in query:
            reviews = connection(self.reviews, cursor)
            data = {"node": {"reviews": reviews}} if cursor else pull(id="PR7", number=7, reviews=reviews)
            return f"reviews{later}", lambda: data
        url = "http://github.localhost/acme/app/pull/7"
        return "pull", lambda: pull(id="PR7", number=7, url=url, baseRefName="release/1#x")

    def _thread(self, id):
        comments = self.comments[id]
        last = {"nodes": [{"author": comments[-1]["author"]}]}
        thread = {"id": id, "isResolved": id in self.resolved, "path": "a.py", "line": 3}
        return thread | {"comments": connection(comments), "lastComment": last}

    def _resolve(self, id):
        self.resolved.add(id)
        return {"resolveReviewThread": {"thread": {"id": id, "isResolved": True}}}


@contextlib.contextmanager
def serve(github):
    """Gives the environment that points gh at it."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            assert self.headers["Authorization"] == f"token {TOKEN}"
            status, reply, more = github.answer(urlsplit(self.path), json.loads(self.body() or "null"))
            if status is None:
                return
            self.send_response(status)
            self.send_header("Content-Type", "application/json; charset=utf-8")
            if more:
                self.send_header("Link", f'<{more}>; rel="next", <{more}0>; rel="last"')
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_POST = do_GET

        def body(self):
            if self.headers["Transfer-Encoding"] != "chunked":
                return self.rfile.read(int(self.headers.get("Content-Length", 0)))
            chunks = []
            while size := int(self.rfile.readline(), 16):
                chunks.append(self.rfile.read(size + 2)[:-2])
            self.rfile.readline()
            return b"".join(chunks)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        proxy = f"http://127.0.0.1:{server.server_port}"
        env = {"HTTP_PROXY": proxy, "HTTPS_PROXY": proxy, "GH_HOST": "github.localhost", "GH_TOKEN": TOKEN}
        try:
            yield env | {"GH_REPO": "acme/app", "GH_TELEMETRY": "0", "GH_NO_UPDATE_NOTIFIER": "1"}
        finally:
            server.shutdown()
