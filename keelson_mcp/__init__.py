"""keelson-mcp: one MCP server in front of a developer's servers, ribs and workflows.

The public names load on first use. The shim imports this package at every agent start, and
must not pay for the host.
"""

TYPE_CHECKING = False  # Importing `typing` for this flag would cost the shim several milliseconds.
if TYPE_CHECKING:
    from keelson_mcp.contract.code_checks import Diagnostic as Diagnostic
    from keelson_mcp.contract.code_checks import SourceFile as SourceFile
    from keelson_mcp.contract.context import RibContext as RibContext
    from keelson_mcp.contract.manifest import Needs as Needs
    from keelson_mcp.contract.parameters import Cursor as Cursor
    from keelson_mcp.contract.parameters import Multiline as Multiline
    from keelson_mcp.contract.refusal import Refusal as Refusal
    from keelson_mcp.contract.rib import AuthStatus as AuthStatus
    from keelson_mcp.contract.rib import ProposedCall as ProposedCall
    from keelson_mcp.contract.rib import Rib as Rib
    from keelson_mcp.contract.rib import RunEvent as RunEvent
    from keelson_mcp.contract.rib import Verdict as Verdict
    from keelson_mcp.contract.views import Action as Action
    from keelson_mcp.contract.views import Actions as Actions
    from keelson_mcp.contract.views import Bar as Bar
    from keelson_mcp.contract.views import Bars as Bars
    from keelson_mcp.contract.views import Board as Board
    from keelson_mcp.contract.views import Card as Card
    from keelson_mcp.contract.views import Cards as Cards
    from keelson_mcp.contract.views import Chart as Chart
    from keelson_mcp.contract.views import Code as Code
    from keelson_mcp.contract.views import Graph as Graph
    from keelson_mcp.contract.views import Html as Html
    from keelson_mcp.contract.views import Link as Link
    from keelson_mcp.contract.views import Log as Log
    from keelson_mcp.contract.views import Markdown as Markdown
    from keelson_mcp.contract.views import Media as Media
    from keelson_mcp.contract.views import Node as Node
    from keelson_mcp.contract.views import Paging as Paging
    from keelson_mcp.contract.views import Row as Row
    from keelson_mcp.contract.views import Rows as Rows
    from keelson_mcp.contract.views import Stat as Stat
    from keelson_mcp.contract.views import Stats as Stats
    from keelson_mcp.contract.views import Table as Table
    from keelson_mcp.contract.views import TableRow as TableRow
    from keelson_mcp.contract.views import Text as Text
    from keelson_mcp.host import Host as Host

_EXPORTS = {
    "host": "Host",
    "contract.context": "RibContext",
    "contract.manifest": "Needs",
    "contract.code_checks": "Diagnostic SourceFile",
    "contract.parameters": "Cursor Multiline",
    "contract.refusal": "Refusal",
    "contract.rib": "AuthStatus ProposedCall Rib RunEvent Verdict",
    "contract.views": "Action Actions Bar Bars Board Card Cards Chart Code Graph Html Link Log Markdown "
    "Media Node Paging Row Rows Stat Stats Table TableRow Text",
}
_HOMES = {name: f"keelson_mcp.{module}" for module, names in _EXPORTS.items() for name in names.split()}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(_HOMES[name]), name)
