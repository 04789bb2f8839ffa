"""What comes and goes leaves nothing behind in the host: connections, edits of the config, and projects.

The catalog is large, so that keeping one for each shows within a few hundred.
"""

import itertools

import pytest

from tests.support import crowd, web
from tests.support.crowd import FULL, SLACK_DESCRIPTORS, SLACK_MB, descriptors, megabytes
from tests.support.keelson import child
from tests.support.waiting import eventually

KINDS = list(itertools.product((crowd.Socket, crowd.Http, crowd.WebSocket), (False, True)))

pytestmark = pytest.mark.timeout(1800 if FULL else 120)


def configure(keelson, edition=0):
    env = {"PADDING": "50000", "EDITION": str(edition)}
    keelson.configure({"a": child("load_server.py", share="user", env=env)})


def connect(keelson, site, number):
    kind, stateless = KINDS[number % len(KINDS)]
    with kind(keelson, site, stateless) as client:
        assert client.open().call("mcp__a__echo", tag="hello") == "hello"


def edit(keelson, site, number):
    configure(keelson, number)
    connect(keelson, site, number)


def visit_project(keelson, site, number):
    (folder := keelson.root / f"project-{number}").mkdir()
    with crowd.Socket(keelson, site, False, folder) as client:
        assert client.open().call("mcp__a__echo", tag="hello") == "hello"


@pytest.mark.parametrize(
    ("step", "warming", "steps"),
    [
        (connect, 600 if FULL else 12, 3_000 if FULL else 60),
        (edit, 300 if FULL else 6, 300 if FULL else 6),
        (visit_project, 600 if FULL else 12, 1_000 if FULL else 12),
    ],
)
@pytest.mark.slow
def test_memory_and_descriptors_are_flat(keelson, step, warming, steps):
    configure(keelson)
    site, pid = web.Web(keelson), keelson.pid()
    for number in range(warming):
        step(keelson, site, number)
    keelson.pid()
    memory, files = megabytes(pid), descriptors(pid)
    for number in range(warming, warming + steps):
        step(keelson, site, number)
    eventually(lambda: descriptors(pid) <= files + SLACK_DESCRIPTORS, "descriptors were left open")
    print(f"\n{steps} x {step.__name__}: {memory:.1f} to {megabytes(pid):.1f} MB")
    print(f"{files} to {descriptors(pid)} descriptors")
    assert megabytes(pid) <= memory + SLACK_MB
