"""Secrets pass from node to node as they are, and are neither stored nor shown."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.features.workflows.engine.secret_values import restore, withhold
from keelson_mcp.tools.redaction.masks import MASK, Mask
from tests.support.workflow_runs import ask, outputs, sh

SECRET = 'decoy-3f9a"1c7e5b'
WRITE = 'printf "%s|%s" "$KEELSON_NODE_a_OUTPUT" "$KEELSON_ARGUMENTS" > seen'


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.sampled_from([SECRET, SECRET.replace('"', "%22"), MASK, "é\\", "["])).map("".join))
)
def test_masked_values_are_restored_exactly(texts):
    masked, marks = withhold({"texts": texts}, Mask([SECRET]), "run")
    assert "3f9a" not in str(masked)
    assert (restore(masked, marks, [SECRET], "run", "It")[0] if marks else masked) == {"texts": texts}


@pytest.mark.parametrize("source", ["vault", "environment"])
async def test_a_value_outlasts_a_restart_and_its_secret_is_not_stored(bench, monkeypatch, source):
    monkeypatch.setenv("DB_PASS", SECRET)
    template = {"vault": "${secret:key}", "environment": "${env:DB_PASS}"}[source]
    (bench.home / "config.toml").write_text(f'vault.backend = "file"\nworkflows.env.A = "{template}"\n')
    await bench.restart()
    if source == "vault":
        await bench.host.core.vault.set("key", SECRET, {})
    name = bench.save(sh("a", 'printf "is $A"'), ask("b", "a"), sh("c", WRITE, "b"))
    run = await bench.settled(bench.start(name, arguments=SECRET if source == "vault" else ""))
    assert outputs(run)["a"] == f"is {MASK}" and "3f9a" not in str(run)
    await bench.stop()
    holders = [
        path.name
        for path in bench.home.rglob("*")
        if path.is_file() and b"3f9a%22" in path.read_bytes().replace(b"\\", b"").replace(b'"', b"%22")
    ]
    assert holders == (["secrets.json"] if source == "vault" else [])
    await bench.restart()
    assert (await bench.answer(run)).status == "succeeded"
    assert (bench.project / "seen").read_text() == f"is {SECRET}|{SECRET if source == 'vault' else ''}"


async def test_a_run_whose_secret_is_gone_fails_until_it_is_back(bench):
    bench.host.core.vault.hold(SECRET)
    name = bench.save(sh("a", "test -e go"), sh("b", WRITE, "a"))
    run = await bench.settled(bench.start(name, arguments=SECRET))
    (bench.project / "go").touch()
    await bench.restart()
    assert (await bench.resume(run)).code == "secret_changed" and not (bench.project / "seen").exists()
    bench.host.core.vault.hold(SECRET)
    assert (await bench.resume(run)).status == "succeeded"
    assert (bench.project / "seen").read_text() == f"|{SECRET}"


async def test_a_tools_result_and_a_nested_runs_reach_the_next_node_whole(bench):
    bench.host.core.vault.hold(SECRET)
    (bench.project / "key").write_text(SECRET)
    bench.save(sh("a", "cat key"), name="inner", expose=True)
    run = await bench.run({"id": "a", "tool": "mcp__flow__inner"}, sh("b", WRITE, "a"))
    assert (outputs(run)["a"], (bench.project / "seen").read_text()) == (MASK, f"{SECRET}|")


async def test_a_weak_secret_passes_through_a_model_and_is_shown(bench):
    bench.host.core.vault.hold("postgres")
    say = {"id": "a", "prompt": "$image.output", "provider": "stub", "depends_on": ["image"]}
    run = await bench.run(sh("image", "printf postgres:16"), say, sh("b", WRITE, "a"))
    assert (outputs(run)["a"], (bench.project / "seen").read_text()) == ("postgres:16", "postgres:16|")


async def test_a_gate_that_is_rejected_after_its_last_round_keeps_its_output(bench):
    bench.host.core.vault.hold(SECRET)
    (bench.project / "key").write_text(SECRET)
    converge = {"gate": "a", "max_rounds": 1, "on_exhaust": "approval"}
    run = await bench.answer(await bench.run(sh("a", "cat key; exit 1"), converge=converge), "reject")
    assert (run.code, outputs(run)["a"]) == ("rejected", MASK)
