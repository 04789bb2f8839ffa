import json


def test_the_operator_reviews_exports_forgets_and_imports(keelson):
    agent, file = keelson.connect(), keelson.root / "memory.jsonl"
    id = agent.data("mcp__mem__remember", text="Naïve 缓存 wins.", sources=["a.md"], stale_days=9)["id"]
    agent.data("mcp__mem__note", text="Staging is down.", section="State")
    assert "Naïve 缓存 wins." in keelson.run("memory", "search", "naive").stdout
    assert keelson.data("memory", "promote", id)["standing"] == "instruction"
    keelson.data("memory", "export", file)
    assert "Forgot" in keelson.run("memory", "forget", id).stdout
    assert keelson.cli("memory", "show", id).returncode == 4

    exported = [json.loads(line) for line in file.read_text().splitlines()]
    file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert keelson.data("memory", "import", file) == {"added": 1, "known": 1, "instructions": 1}
    assert keelson.data("memory", "export")["entries"] == exported[::-1]
