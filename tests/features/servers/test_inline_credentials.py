from keelson_mcp.features.servers.inline_credentials import suspects
from keelson_mcp.settings.servers import ServerEntry
from tests.support.keelson import faulty


def test_credentials_are_known_by_their_names_and_places():
    entry = ServerEntry(
        command="x",
        args=[
            "--token",
            "after-a-flag",
            "--api-key=within-a-flag",
            "${env:GH_TOKEN}",
            "--zone",
            "Europe/Oslo",
        ],
        env={"DATABASE_URL": "postgres://u:in-a-url@db/x", "TOKEN_FILE": "/etc/a/token", "TZ": "${env:TZ}"},
    )
    found = set(suspects(entry, {"GH_TOKEN": "from-the-caller", "TZ": "Europe/Oslo"}))
    assert found == {"after-a-flag", "within-a-flag", "from-the-caller", "in-a-url"}


def test_a_credential_is_kept_from_the_very_first_intent(keelson):
    keelson.configure({"a": faulty("a", env={"API_KEY": "key-abcdefgh"})}).data("tools")
    keelson.stop()
    assert keelson.connect().call("mcp__a__echo", text="key-abcdefgh") == "key-abcdefgh"
    assert "key-abcdefgh" not in keelson.run("ledger", "export").stdout
