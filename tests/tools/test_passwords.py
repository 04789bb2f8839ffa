import json
from typing import Literal

import pytest

from keelson_mcp import Host, Rib, RibContext
from keelson_mcp.contract.json import text_of
from keelson_mcp.tools.redaction.masks import MASK
from keelson_mcp.tools.redaction.passwords import is_weak
from keelson_mcp.tools.redaction.redactor import MAX_PASSWORDS, Redactor, credentials, recordable
from tests.support.keelson import faulty


@pytest.mark.parametrize(
    "secret", ["postgres", "Password123!", "my_database", "12345678", "root:root", "x9$k"]
)
def test_a_weak_secret_is_masked_in_records_alone(secret):
    held, text = frozenset({secret}), f"use {secret} at pg://app:postgres@db"
    redactor = Redactor(lambda: held)
    assert [mask.apply(text) == text for mask in redactor.masks()] == [True, True, True, False]
    assert redactor.records.apply({secret: secret}) == {secret: MASK}
    assert redactor.contains_secret(text) is None


@pytest.mark.parametrize("secret", ["qhzvkmwpxrtlbndc", "k3J9xQ2m", "sesame-opens-it", "p@ssw0rd!x"])
def test_what_no_text_holds_by_chance_is_strong(secret):
    assert not is_weak(secret)


def test_names_schemas_and_keys_stay_even_for_a_strong_secret():
    held = frozenset({word := "acme_production_db"})
    mask = Redactor(lambda: held).results
    schema = {"properties": {word: {"enum": [word]}, "title": {"const": word}}, "required": [word]}
    tool = {"name": f"{word}_query", "inputSchema": schema}
    assert mask.definition(tool | {"description": word}) == tool | {"description": MASK}
    assert mask.definition({"inputSchema": {"default": word}}) == {"inputSchema": {}}
    form = {"requestedSchema": schema}
    assert mask.apply(form | {"message": word}) == form | {"message": MASK}
    assert mask.apply({f"{word}_size": word}) == {f"{word}_size": MASK}


def test_credentials_among_arguments_are_known_by_name():
    def arguments(secret):
        fields = [{"name": "Password", "value": secret}, {"name": "User", "value": "me"}]
        named = {"login": {"newPassword": secret}, "headers": {"X-API-Key": secret}, "access_token": secret}
        return named | {"fields": fields, "key": "k", "page_token": "2", "max_tokens": 5, "secret": True}

    assert recordable(None, arguments("pw")) == arguments(MASK)


def test_only_the_latest_passwords_are_kept_and_none_alters_what_is_acted_on():
    redactor = Redactor(frozenset)
    for number in range(MAX_PASSWORDS + 1):
        redactor.learn(credentials({"password": f"k3J9-{number}-xQ2m"}))
    assert redactor.records.apply("k3J9-0-xQ2m k3J9-1-xQ2m") == f"k3J9-0-xQ2m {MASK}"
    assert redactor.outbound.apply("k3J9-1-xQ2m") == "k3J9-1-xQ2m"


def test_a_weak_secret_renames_nothing_and_a_password_reaches_no_record(keelson):
    keelson.configure({"a": faulty("a", env={"DB_PASS": "${env:DB_PASS}"})}, vault={"backend": "file"})
    keelson.data("secret", "set", "word", input="echo")
    wire = keelson.connect(DB_PASS="tiger")
    assert wire.call("mcp__a__echo", text="echo decoyPw77", password="decoyPw77") == "echo decoyPw77"
    wire.call("mcp__a__log", line="decoyPw77 tiger")
    seen = keelson.connect().call("mcp__host__history") + keelson.run("ledger", "export").stdout
    seen += json.dumps(keelson.data("logs", "a"))
    assert "mcp__a__echo" in seen and "decoyPw77" not in seen and "tiger" not in seen


@pytest.mark.parametrize(
    ("uri", "stays"),
    [
        ("db://{}/tables", True),
        ("db://{}/tables{{?page}}", True),
        ("db://me:{}@host/tables", False),
        ("db://host/tables?key={}", False),
        ("https://example.com/bot{}/file", False),
    ],
)
def test_a_uri_that_only_names_a_resource_stays_for_its_caller(uri, stays):
    held = frozenset({word := "acme_production_db"})
    redactor, link = Redactor(lambda: held), {"uri": uri.format(word), "uriTemplate": uri.format(word)}
    masked = dict.fromkeys(link, uri.format(MASK))
    assert redactor.results.apply(link) == redactor.results.definition(link) == (link if stays else masked)
    assert redactor.records.apply(link) == redactor.outbound.apply(link) == masked


async def test_a_search_gives_the_names_and_schemas_that_calls_go_by(tmp_path):
    rib, word = Rib("db"), "acme_production_db"

    @rib.tool()
    async def acme_production_db_query(ctx: RibContext, database: Literal["acme_production_db"]) -> str:
        """Query acme_production_db."""
        return "rows"

    (tmp_path / "config.toml").write_text("[search]\nmodel = false\n")
    async with Host(tmp_path, ribs=[rib]) as host:
        host.core.vault.hold(word)
        result = await host.call("mcp__host__search_tools", {"query": "query acme", "limit": 1})
        [tool] = json.loads(text_of(result))["tools"]
        assert [tool] == result["structuredContent"]["tools"] and tool["description"] == f"Query {MASK}."
        database = tool["inputSchema"]["properties"]["database"]["const"]
        assert text_of(await host.call(tool["name"], {"database": database})) == "rows"
