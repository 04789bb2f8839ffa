"""A run's open questions as cards. The run's own page and the Approvals page both show them."""

from keelson_mcp.contract.views import Action, Card, Cell, Link, Text
from keelson_mcp.features.workflows.api.artifacts import mentioned_in
from keelson_mcp.features.workflows.engine.views import PauseView, RunView
from keelson_mcp.view_parts import code, verbatim


def question_cards(run: RunView) -> list[Card]:
    return [_card(run, pause) for pause in run.pauses]


def _card(run: RunView, pause: PauseView) -> Card:
    fields: dict[str, Cell] = {"In": code(run.checkout), "Started by": run.actor}
    if files := mentioned_in(run, pause.message):
        fields["Read first"] = f"{', '.join(files)}, on the run's page"
    given = {"id": run.id, "pause_id": pause.pause_id}
    return Card(
        title=f"{run.workflow}: {pause.node}",
        badge=Text(text="paused", tone="warn"),
        # The message holds nodes' outputs, such as a diff or a command, which Markdown would alter.
        body=verbatim(pause.message) if pause.message else None,
        fields={name: value for name, value in fields.items() if value},
        link=Link(surface="runs-one", params={"id": run.id}),
        actions=[Action(name=f"controls/{verb}", arguments=given) for verb in ("approve", "reject")],
    )
