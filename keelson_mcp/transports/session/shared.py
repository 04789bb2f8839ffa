"""The state that all sessions share."""

from dataclasses import dataclass, field

from keelson_mcp.contract.caller import Caller
from keelson_mcp.core import Core
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.transports.session.client_tasks import ClientTasks
from keelson_mcp.transports.session.reply_channel import SuspendedCalls


@dataclass(frozen=True)
class SessionShared:
    core: Core
    suspended: SuspendedCalls = field(default_factory=SuspendedCalls)
    client_tasks: ClientTasks = field(default_factory=ClientTasks)
    tasks: Tasks = field(default_factory=Tasks)
    """Work that outlives the session that began it."""

    def release(self, caller: Caller) -> None:
        """End the suspended calls, the tasks and the server processes of a caller's session."""
        self.suspended.abandon(caller.session_key)
        self.client_tasks.abandon(caller.session_key)
        self.core.registry.release(caller)
