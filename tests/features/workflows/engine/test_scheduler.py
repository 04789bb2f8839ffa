"""The scheduler against a plain model, which takes the nodes one by one in the file's order."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.features.workflows.engine.scheduler import (
    ENDED,
    Again,
    Exhausted,
    Schedule,
    Skip,
    Start,
)
from keelson_mcp.features.workflows.format.definition import BashNode, Workflow

RULES = {
    "all_success": lambda found: all(s == "succeeded" for s in found),
    "one_success": lambda found: "succeeded" in found,
    "none_failed_min_one_success": lambda found: "succeeded" in found and "failed" not in found,
    "all_done": lambda found: True,
}
ROUNDS = 3
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


def workflow_of(nodes, **keys):
    return Workflow(name="w", description="d", nodes=nodes, **keys)


@st.composite
def cases(draw):
    """A workflow, and each node's fate in each round. `skipped` stands for a `when` that misses."""
    nodes = []
    for index in range(draw(st.integers(1, 10))):
        earlier = st.sets(st.sampled_from([n.id for n in nodes]), max_size=3) if nodes else st.just(())
        named = " ".join(f"$KEELSON_NODE_{id}_OUTPUT" for id in sorted(draw(earlier)))
        node = BashNode(
            id=f"n{index}",
            bash=f"echo {named}",
            depends_on=sorted(draw(earlier)),
            trigger_rule=draw(st.sampled_from(list(RULES))),
        )
        nodes.append(node)
    converge = st.fixed_dictionaries(
        {"gate": st.sampled_from([n.id for n in nodes]), "max_rounds": st.integers(1, ROUNDS)}
    )
    fate = st.sampled_from(["succeeded", "succeeded", "succeeded", "failed", "skipped"])
    fates = {(node.id, round): draw(fate) for node in nodes for round in range(1, ROUNDS + 1)}
    return workflow_of(nodes, converge=draw(st.none() | converge)), fates, draw(st.booleans())


def ancestors(workflow, id):
    return {a for parent in workflow.by_id[id].depends_on for a in (parent, *ancestors(workflow, parent))}


def model(workflow, fates, waive):
    statuses, starts, round, region = {}, Counter(), 1, set()

    def run(nodes):
        for node in nodes:
            found = [statuses[id] for id in node.depends_on]
            triggered = not found or RULES[node.trigger_rule](found)
            starts[node.id] += triggered
            statuses[node.id] = fates[node.id, round] if triggered else "skipped"

    if workflow.converge:
        gate = workflow.converge.gate
        region = {gate, *ancestors(workflow, gate)}
        for round in range(1, workflow.converge.max_rounds + 1):  # noqa: B007
            run(node for node in workflow.nodes if node.id in region)
            if statuses[gate] == "succeeded":
                break
        else:
            if not waive:
                return dict.fromkeys(workflow.by_id, "skipped") | statuses | {gate: "failed"}, +starts, False
            statuses |= {id: "succeeded" for id in region if statuses[id] == "failed" or id == gate}
    run(node for node in workflow.nodes if node.id not in region)
    succeeded = all(
        any(
            id in node.depends_on and node.trigger_rule != "all_success" and statuses[node.id] == "succeeded"
            for node in workflow.nodes
        )
        for id, status in statuses.items()
        if status == "failed"
    )
    return statuses, +starts, succeeded


def play(workflow, fates, waive, random):
    """Nodes end in a random order, and now and then the schedule is rebuilt, as after a restart."""
    statuses = dict.fromkeys(workflow.by_id, "pending")
    schedule, starts, running, abandoned = Schedule(workflow, statuses), Counter(), [], False
    gate = workflow.converge and workflow.converge.gate

    def waits(id):
        gated = [gate] if gate and id not in workflow.converging else []
        return {a for other in (*workflow.waits_for[id], *gated) for a in (other, *waits(other))}

    def free(id):
        return all(statuses[other] in ENDED for other in waits(id))

    while True:
        match schedule.next():
            case Start(id):
                assert statuses[id] == "pending" and free(id)
                statuses[id] = "running"
                starts[id] += 1
                running.append(id)
            case Skip(id):
                statuses[id] = "skipped"
            case Again(ids):
                assert not running
                statuses |= dict.fromkeys(ids, "pending")
            case Exhausted() if waive:
                statuses |= dict.fromkeys([*schedule.waive(), gate], "succeeded")
            case Exhausted():
                schedule.abandon()
                statuses[gate], abandoned = "failed", True
            case None:
                assert not [id for id, status in statuses.items() if status == "pending" and free(id)]
                if not running:
                    return statuses, starts, not schedule.failures()
                id = running.pop(random.randrange(len(running)))
                if not abandoned and random.random() < 0.3:
                    schedule = Schedule(workflow, statuses, schedule.round)
                statuses[id] = fates[id, schedule.round]
                schedule.end(id, statuses[id])


@seeded
@given(cases(), st.randoms(use_true_random=False))
def test_any_order_of_endings_agrees_with_the_model(case, random):
    assert play(*case, random) == model(*case)


def test_a_long_cascade_of_skips_does_not_recurse():
    nodes = [BashNode(id=f"n{i}", bash="true", depends_on=[f"n{i - 1}"] if i else []) for i in range(3000)]
    schedule = Schedule(workflow_of(nodes), {node.id: "pending" for node in nodes})
    assert schedule.next() == Start("n0")
    schedule.end("n0", "failed")
    assert list(iter(schedule.next, None)) == [Skip(node.id) for node in nodes[1:]]
    assert schedule.failures() == ["n0"]
