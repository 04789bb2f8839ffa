"""Resources, prompts, completion and the two views, for each protocol version of client and server."""

import pytest

from keelson_mcp.transports.session.subscriptions import MAX_RESOURCES
from tests.support.keelson import child
from tests.support.waiting import eventually

eras = pytest.mark.parametrize(
    ("stateless", "flags"), [(c, s) for c in (False, True) for s in ((), ("stateless",))]
)


def library(tag, *flags, **settings):
    return child("library_server.py", tag, *flags, **settings)


def read(wire, uri):
    (found,) = wire.request("resources/read", {"uri": uri})["contents"]
    assert found["uri"] == uri
    return found["text"]


def error_of(wire, method, **params):
    return wire.reply(wire.send(method, params))["error"]


@eras
def test_two_servers_with_the_same_names_stay_apart(keelson, stateless, flags):
    wire = keelson.configure({"a": library("a", *flags), "b": library("b")}).connect(stateless=stateless)
    listed = {found["uri"]: found for found in wire.request("resources/list")["resources"]}
    assert listed["keelson://a/book://index"]["_meta"] == {"k": 1}
    assert read(wire, "keelson://b/book://index") == "b has book://index"
    templates = [
        found["uriTemplate"] for found in wire.request("resources/templates/list")["resourceTemplates"]
    ]
    assert read(wire, templates[-2].format(n=3)) == "a has book://page/3"

    page, web = (link["uri"] for link in wire.result("mcp__a__link")["content"])
    assert (read(wire, page), web) == ("a has book://page/7", "https://example.com/")

    prompts = {found["name"]: found for found in wire.request("prompts/list")["prompts"]}
    assert prompts["mcp__a__review"]["icons"]
    got = wire.request("prompts/get", {"name": "mcp__a__review", "arguments": {"book": "x"}})
    assert (got["description"], read(wire, got["messages"][0]["content"]["uri"])) == (
        "a/review",
        "a has book://index",
    )

    for ref, values in [
        ({"type": "ref/prompt", "name": "mcp__b__review"}, ["b", "review"]),
        ({"type": "ref/resource", "uri": templates[-2]}, ["a", "book://page/{n}"]),
    ]:
        asked = {"ref": ref, "argument": {"name": "n", "value": ""}}
        assert wire.request("completion/complete", asked)["completion"]["values"] == values
    assert "mcp__a__resources/read" in str(keelson.data("ledger", "list"))


def test_a_server_s_own_uri_resolves_only_if_one_server_has_it(keelson):
    wire = keelson.configure({"a": library("a"), "b": library("b")}).connect()
    assert read(wire, "book://b") == "b has book://b"
    assert "keelson://a/book://index" in error_of(wire, "resources/read", uri="book://index")["message"]
    assert error_of(wire, "resources/read", uri="film://x")["code"] == -32602
    assert "mcp__a__review" in error_of(wire, "prompts/get", name="mcp__a__reveiw")["message"]


def test_instructions_and_meta_are_passed_on(keelson):
    keelson.configure({"a": library("a")}).data("tools")
    wire = keelson.connect()
    assert "Ask a about books." in wire.opening["instructions"]
    meta = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "example.com/k": 1}
    result = wire.request("tools/call", {"name": "mcp__a__meta", "_meta": meta})
    assert all(word in result["content"][0]["text"] for word in (meta["traceparent"], "example.com/k"))
    assert "mcp__a__meta" in str(keelson.data("ledger", "list", "--trace", "a" * 32))


@eras
def test_a_subscription_outlives_a_crash_and_ends_when_asked(keelson, stateless, flags):
    wire = keelson.configure({"a": library("a", *flags)}).connect(stateless=stateless)
    uri = "keelson://a/book://index"
    if stateless:
        stream = wire.send(
            "subscriptions/listen", {"notifications": {"resourceSubscriptions": [uri, "no://x"]}}
        )
        assert wire.hear("acknowledged")[0]["notifications"] == {"resourceSubscriptions": [uri]}
    else:
        wire.request("resources/subscribe", {"uri": uri})
    wire.refused("mcp__a__crash")
    wire.call("mcp__a__touch", uri="book://index")
    assert wire.hear("resources/updated")[0]["uri"] == uri
    if stateless:
        wire.notify("notifications/cancelled", {"requestId": stream})
    else:
        wire.request("resources/unsubscribe", {"uri": uri})
    eventually(lambda: wire.data("mcp__a__watched") == [], "the server still has the subscription")


def test_a_shared_server_s_updates_go_to_its_subscribers_alone(keelson):
    keelson.configure({"a": library("a", share="project")})
    staying, leaving, other = (keelson.connect() for _ in range(3))
    for wire in (staying, leaving):
        wire.request("resources/subscribe", {"uri": "keelson://a/book://index"})
    leaving.request("resources/unsubscribe", {"uri": "keelson://a/book://index"})
    other.call("mcp__a__touch", uri="book://index")
    staying.hear("resources/updated")
    leaving.request("ping")
    assert leaving.heard("resources/updated") == other.heard("resources/updated") == []


def test_a_log_is_filtered_by_the_client_s_level(keelson):
    wire = keelson.configure({"a": library("a")}).connect()
    wire.request("logging/setLevel", {"level": "warning"})
    wire.call("mcp__a__log")
    assert [message["data"] for message in wire.heard("notifications/message")] == ["error"]


@eras
def test_roots_default_to_the_project_where_it_is_granted(keelson, stateless, flags):
    servers = {"a": library("a", *flags, sandbox={"read": ["${project}"]}), "b": library("b")}
    wire = keelson.configure(servers).connect(stateless=stateless)
    assert [root["uri"] for root in wire.data("mcp__a__ask", method="roots/list")["roots"]] == [
        keelson.project.as_uri()
    ]
    assert wire.data("mcp__b__ask", method="roots/list") == {"roots": []}


@pytest.mark.parametrize("flags", [(), ("stateless",)])
def test_sampling_reaches_a_client_that_declares_it_and_fails_promptly_otherwise(keelson, flags):
    keelson.configure({"a": library("a", *flags)})
    question = {"method": "sampling/createMessage", "params": {"messages": [], "maxTokens": 1}}
    able = keelson.spawn().initialize(capabilities={"sampling": {}})
    able.answer = lambda request: {"model": request["method"]}
    assert able.data("mcp__a__ask", **question) == {"model": "sampling/createMessage"}
    assert "does not declare" in str(keelson.connect().result("mcp__a__ask", **question))


def test_a_shared_server_s_question_is_never_guessed_at(keelson):
    keelson.configure({"a": library("a", share="project")})
    holding, asking = keelson.connect(), keelson.connect()
    holding.start("mcp__a__hold")
    holding.hear("progress")
    answer = asking.data("mcp__a__ask", method="elicitation/create", params={"message": "?"})
    assert "Several clients" in answer["message"]


def test_the_single_server_view_shows_a_server_as_it_is(keelson):
    wire = keelson.configure({"a": library("a"), "b": library("b")}).connect("--only", "a")
    assert (wire.opening["serverInfo"]["name"], wire.opening["instructions"]) == ("a", "Ask a about books.")
    assert read(wire, wire.result("link")["content"][0]["uri"]) == "a has book://page/7"
    assert [prompt["name"] for prompt in wire.request("prompts/list")["prompts"]] == ["review"]
    assert "no server" in error_of(keelson.spawn("--only", "c"), "initialize")["message"]


def test_a_hidden_tool_answers_as_unknown(keelson):
    servers = {"a": library("a"), "b": library("b")}
    wire = keelson.configure(
        servers, expose={"read_only": True, "hide": ["mcp__b__*", "mcp__host__*"]}
    ).connect()
    assert [name for name in wire.names() if name.startswith(("mcp__a", "mcp__b", "mcp__host"))] == [
        "mcp__a__link"
    ]
    for name in ("mcp__a__touch", "mcp__b__link", "mcp__a__nothing"):
        assert wire.refused(name).startswith("Unknown tool")
    assert "keelson://b" not in str(wire.request("resources/list"))
    assert "Unknown resource" in error_of(wire, "resources/read", uri="keelson://b/book://index")["message"]
    assert keelson.connect("--only", "a").names() == ["link"]


@pytest.mark.parametrize("how", ["restart", "edit"])
def test_a_subscription_outlives_its_server_s_replacement(keelson, how):
    wire = keelson.configure({"a": library("a")}).connect()
    wire.request("resources/subscribe", {"uri": "keelson://a/book://index"})
    keelson.data("restart", "a") if how == "restart" else keelson.configure({"a": library("a", timeout=900)})
    eventually(lambda: wire.data("mcp__a__watched") == ["book://index"], "the subscription was lost")


def test_one_client_s_log_level_does_not_silence_another(keelson):
    keelson.configure({"a": library("a", share="project")})
    quiet, other = keelson.connect(), keelson.connect()
    quiet.request("logging/setLevel", {"level": "error"})
    for wire in (quiet, other):
        wire.call("mcp__a__log")
    assert [len(wire.heard("notifications/message")) for wire in (quiet, other)] == [1, 2]


@pytest.mark.parametrize("empty", [[], {}])
def test_an_empty_meta_is_taken_for_none(keelson, empty):
    wire = keelson.configure({"a": library("a")}).connect()
    result = wire.request("tools/call", {"name": "mcp__a__link", "_meta": empty})
    assert result == wire.result("mcp__a__link")


def test_the_limit_on_subscriptions_counts_each_resource_once(keelson):
    wire = keelson.configure({"a": library("a")}).connect()
    pages = [f"keelson://a/book://page/{n}" for n in range(MAX_RESOURCES + 5)]
    replies = [wire.reply(id) for id in [wire.send("resources/subscribe", {"uri": uri}) for uri in pages]]
    taken = [uri for uri, reply in zip(pages, replies, strict=True) if "result" in reply]
    assert len(taken) == MAX_RESOURCES
    wire.request("resources/subscribe", {"uri": taken[0]})  # As the host does when a server is replaced.
