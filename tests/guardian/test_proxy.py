"""A list of hosts, with real children and the real kernel. Every peer is a mock on loopback."""

import asyncio
import base64
import socket
import sys

import pytest

from keelson_mcp import Refusal
from keelson_mcp.guardian import Guardian, Sandbox
from keelson_mcp.settings.network_rules import parse_host
from tests.support.programs import program
from tests.support.site import site

GET = """
import sys, urllib.request as r
for url in sys.argv[1:]:
    try:
        print(r.urlopen(url).read().decode())
    except r.HTTPError as error:
        print(error.code)
"""


@pytest.fixture
def web():
    with site() as server:
        yield server


@pytest.fixture(autouse=True)
async def _needs_port_rules(world):
    if (await world.guardian.kernel()).abi < 4:
        pytest.skip("this kernel has no port rules")


async def get(world, hosts, *urls):
    outcome = await world.run(sys.executable, "-IS", "-c", GET, *urls, sandbox=Sandbox(network=hosts))
    assert outcome.code == 0, outcome.err
    return outcome.out.split()


async def test_names_go_through_the_callers_proxy_whose_login_the_child_never_sees(world, web):
    world.env |= dict.fromkeys(["http_proxy", "HTTPS_PROXY"], f"http://me:p%40ss@{web.address}")
    allowed = ["http://api.test/x?y", "http://API.test./", "http://a.b.wild.test/"]
    denied = ["http://wild.test/", "http://notapi.test/", "http://api.test:81/", "http://xwild.test/"]
    hosts = ("api.test", "*.wild.test")
    assert await get(world, hosts, *allowed, *denied) == ["hello"] * 3 + ["403"] * 4
    tunnel = await world.run(program("curl"), "-sp", "http://api.test/in", sandbox=Sandbox(network=hosts))
    assert tunnel.out == "hello"
    login = "Basic " + base64.b64encode(b"me:p@ss").decode()
    assert web.seen[0] == ("GET", "http://api.test/x?y", login)
    assert web.seen[3:] == [("CONNECT", "api.test:80", login), ("GET", "/in", None)]
    assert "me:" not in (await world.run("env", sandbox=Sandbox(network=hosts))).out


async def test_a_listed_port_works_by_proxy_by_tunnel_and_directly(world, web):
    sandbox, url = Sandbox(network=(f"localhost:{web.server_port}",)), f"http://{web.address}/"
    post = f"import httpx2; print(len(httpx2.post('{url}', content=bytes(3_000_000)).content))"
    assert (await world.run(sys.executable, "-c", post, sandbox=sandbox)).out == "3000000"
    assert (await world.run(program("curl"), "-sp", url, sandbox=sandbox)).out == "hello"
    fetch = f"fetch('{url}').then(r => r.text()).then(console.log)"
    assert (await world.run(program("node"), "-e", fetch, sandbox=sandbox)).out == "hello"
    assert {login for _, _, login in web.seen} == {None}


@pytest.mark.parametrize("abi", [4, None])
async def test_nothing_else_gets_out(world, web, abi):
    with socket.create_server(("127.0.0.1", 0)) as other:
        attempts = {
            "listed": f"socket().connect({web.server_address})",
            "listed, naming tcp": f"socket(AF_INET, SOCK_STREAM, 6).connect({web.server_address})",
            "unlisted": f"socket().connect({other.getsockname()})",
            "fast open": f"socket().sendto(b'x', MSG_FASTOPEN, {other.getsockname()})",
            "udp": "socket(type=SOCK_DGRAM)",
            "udp6": "socket(AF_INET6, SOCK_DGRAM)",
            "mptcp": "socket(proto=262)",
            "sctp": "socket(proto=132)",
            "bind": "socket().bind(('127.0.0.1', 0))",
            "listen": "socket().listen()",
        }
        code = f"from socket import *\nfor name, code in {attempts}.items():\n"
        code += " try: exec(code); print(name)\n except PermissionError: pass"
        async with Guardian(world.home, max_abi=abi) as guardian:
            outcome = await world.python(code, guardian=guardian, sandbox=Sandbox(network=(web.address,)))
    assert (outcome.out.splitlines(), outcome.err) == (["listed", "listed, naming tcp"], "")


async def test_a_proxy_serves_its_own_child_alone_and_ends_with_it(world, web):
    launch = world.launch("sh", "-c", "echo $http_proxy; cat", sandbox=Sandbox(network=(web.address,)))
    owner = await world.guardian.spawn(launch)
    address = (await world.line(owner)).rpartition("@")[2]
    borrow = program("curl"), "-sx", address, "-o/dev/null", "-w%{http_code}", f"http://{web.address}/"
    assert (await world.run(*borrow)).out == "407"
    assert (await world.run(*borrow, sandbox=Sandbox(network=(web.address,)))).out == "000"
    assert not web.seen
    await world.finish(owner)
    assert (await world.run(*borrow)).out == "000"


async def test_a_listed_name_may_not_lead_to_this_machine(world, web, monkeypatch):
    async def lookup(host, port, **_):
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", ("127.0.0.1", port))]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", lookup)
    name = f"api.test:{web.server_port}"
    assert await get(world, (name,), f"http://{name}/") == ["403"]
    assert not web.seen


async def test_below_abi_4_a_list_is_refused(world):
    async with Guardian(world.home, max_abi=3) as guardian:
        with pytest.raises(Refusal, match=r"Linux 6\.7.*true or false"):
            await guardian.spawn(world.launch("true", sandbox=Sandbox(network=("api.test",))))


async def test_entries_as_people_type_them():
    typed = [" API.Test. ", "bücher.test", "[0::1]:5432", "*.a.test:443"]
    assert [str(parse_host(t)) for t in typed] == (
        ["api.test", "xn--bcher-kva.test", "[::1]:5432", "*.a.test:443"]
    )
    assert parse_host("localhost:443").direct_port is None
    for wrong in [
        "",
        "*",
        "https://a.test",
        "a.test/x",
        "a.test:0",
        "a.test:70000",
        "*.1.2.3.4",
        "a b",
        "127.1",
    ]:
        with pytest.raises(ValueError, match="is not a host"):
            parse_host(wrong)
