import asyncio

import pytest

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.engine.locks import lock_mode
from keelson_mcp.features.workflows.node_context import Failed
from tests.support.programs import npm_program
from tests.support.waiting import eventually, is_running
from tests.support.workspaces import executable, workflow

DAEMON = (
    "setsid bash -c 'echo $$ >pid.new; mv pid.new pid; exec sleep 300' & until [ -e pid ]; do sleep .01; done"
)


async def test_bash_keeps_its_newline_and_has_no_stdin(bench):
    assert (
        await bench.bash("cat; pwd; echo $converge.round; yes | head -1", round=2)
        == f"{bench.project}\n2\ny\n"
    )
    assert bench.reported == []


async def test_a_failure_has_the_code_the_end_of_stderr_and_the_output(bench):
    with pytest.raises(Failed) as failure:
        await bench.bash("echo so far; seq 5000 >/dev/stderr; exit 3")
    assert (failure.value.code, failure.value.output) == ("exit_status", "so far\n")
    assert "code 3" in failure.value.message and failure.value.message.endswith("4999\n5000")
    assert len(failure.value.message) < 450
    assert bench.reported[999] == ("log", "1000") and [kind for kind, _ in bench.reported[1000:]] == [
        "warning"
    ]


async def test_a_timeout_sends_term_and_keeps_the_output(bench):
    workspace = await bench.open()
    await bench.bash("true", workspace)
    with pytest.raises(Failed, match="timed out") as failure:
        await bench.bash(
            "trap 'echo bye' TERM; echo hi; while :; do sleep 300 & wait; done", workspace, seconds=1
        )
    assert failure.value.output == "hi\nbye\n"
    assert await bench.bash("echo next", workspace) == "next\n"


async def test_background_processes_end_with_their_node_and_other_nodes_continue(bench):
    workspace = await bench.open()
    neighbour = asyncio.create_task(bench.bash("until [ -e go ]; do sleep .01; done; echo alive", workspace))
    assert await bench.bash(f"{DAEMON}; echo done", workspace) == "done\n"
    assert not is_running(int((bench.project / "pid").read_text()))
    await bench.bash("trap '' TERM; kill 0; touch go", workspace)
    assert await neighbour == "alive\n"


async def test_cancelling_returns_once_every_process_is_gone(bench):
    node = asyncio.create_task(bench.bash(f"{DAEMON}; sleep 300"))
    await asyncio.to_thread(eventually, (bench.project / "pid").exists)
    node.cancel()
    await asyncio.wait([node])
    assert not is_running(int((bench.project / "pid").read_text()))


async def test_output_is_complete_or_the_node_fails_with_a_code(bench):
    assert len(await bench.bash("yes | head -c 8388608")) == 8388608
    assert await bench.bash("exec > >(cat); echo late") == "late\n"
    with pytest.raises(Failed, match="8 MiB") as failure:
        await bench.bash("yes")
    assert failure.value.code == "output_too_large"


async def test_bytes_that_are_not_text(bench):
    output = await bench.bash(r"printf 'a\0b\377'")
    assert output == "a\0b\ufffd"
    source = 'echo "$KEELSON_NODE_a_OUTPUT"; cat "$KEELSON_NODE_a_OUTPUT_FILE"'
    assert await bench.bash(source, outputs={"a": output}) == f"a\ufffdb\ufffd\n{output}"
    assert [kind for kind, _ in bench.reported] == ["warning", "warning"]


@pytest.mark.parametrize("repeats", [1, 50_000])
async def test_values_stay_text_and_whole_at_any_size(bench, repeats):
    text = " '\"; $(touch ran) `touch ran` \\ é $converge.round\n\n" * repeats
    source = 'printf %s "$KEELSON_ARGUMENTS" "${KEELSON_INPUTS_a_b}" "$KEELSON_NODE_up_1_OUTPUT"; /bin/true'
    assert (
        await bench.bash(source, inputs={"ARGUMENTS": text, "a-b": text}, outputs={"up-1": text}) == text * 3
    )
    assert not (bench.project / "ran").exists()


async def test_many_outputs_and_a_long_body_still_start(bench):
    outputs = {f"n{i}": "x" * 20_000 for i in range(300)}
    source = (
        f'# {"." * 200_000}\nwc -c <"$KEELSON_NODE_n299_OUTPUT_FILE"; echo ${{#KEELSON_NODE_n298_OUTPUT}}'
    )
    assert await bench.bash(source, outputs=outputs) == "20000\n20000\n"


async def test_a_program_is_not_handed_part_of_a_value(bench):
    with pytest.raises(Refusal, match="KEELSON_NODE_a_OUTPUT_FILE"):
        await bench.bash("printenv KEELSON_NODE_a_OUTPUT", outputs={"a": "x" * 200_000})


async def test_only_direct_and_named_outputs_are_passed(bench):
    source = "compgen -e | grep ^KEELSON_NODE | sort # KEELSON_NODE_a_OUTPUT"
    chain = [
        {"id": id, "bash": source, "depends_on": list(up)}
        for id, up in zip("abcd", ["", *"abc"], strict=True)
    ]
    workspace = await bench.open()
    done = await workspace.bash(
        bench.context(workspace, workflow(*chain), outputs=dict.fromkeys("abc", "x")), source, 60
    )
    assert done.output.split() == [f"KEELSON_NODE_{id}_OUTPUT{end}" for id in "ac" for end in ("", "_FILE")]


async def test_an_output_file_is_read_only_and_follows_a_new_round(bench):
    workspace, file = await bench.open(), '"$KEELSON_NODE_a_OUTPUT_FILE"'
    assert await bench.bash(f"ln -sf $PWD/target {file}; cat {file}", workspace, outputs={"a": "1"}) == "1"
    assert await bench.bash(f"cat {file}", workspace, outputs={"a": "2"}) == "2"
    assert not (bench.project / "target").exists()


async def test_python_scripts_run_without_uv_on_the_path(bench):
    source = "import os\nprint(os.environ['KEELSON_ARGUMENTS'], end='\\n\\n')"
    assert await bench.script(source, "uv", inputs={"ARGUMENTS": "hi"}) == "hi\n"
    assert (
        await bench.script("greet", "uv", {"scripts/greet.py": source}, inputs={"ARGUMENTS": "ho"}) == "ho\n"
    )


async def test_a_missing_runtime_is_named(bench):
    with pytest.raises(Refusal, match="bun is not on the caller's PATH"):
        await bench.script("console.log(1)", "bun")


async def test_bun_scripts_find_the_projects_packages(bench):
    bench.env["PATH"] += ":" + npm_program("bun").removesuffix("/bun")
    executable(bench.project / "node_modules/seven/index.js", "module.exports = 7")
    source = "import seven from 'seven'; const n: number = seven; console.log(n)"
    assert await bench.script(source, "bun") == "7"
    assert await bench.script("count", "bun", {"scripts/count.ts": f"#!/usr/bin/env bun\n{source}"}) == "7"


async def test_forge_leaves_other_verbs_to_gh(bench):
    executable(bench.user / "tools/gh", '#!/bin/sh\necho "gh $# $*"')
    bench.env["PATH"] = f"{bench.user}/tools:/usr/bin:/bin"
    assert await bench.bash("forge pr view 'a b'") == "gh 3 pr view a b\n"


def test_lock_mode():
    assert lock_mode(workflow()) == "exclusive"
    assert lock_mode(workflow(worktree={"enabled": True})) is None
    assert lock_mode(workflow(mutates_checkout=False)) is None
    assert lock_mode(workflow(mutates_checkout=False, locking="shared")) == "shared"
