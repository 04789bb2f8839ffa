"""What all sessions share."""

from dataclasses import dataclass, field

from keelson_mcp.contract.caller import Caller
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.tools.executor import Executor
from keelson_mcp.tools.registry import Registry
from keelson_mcp.transports.session.reply_channel import SuspendedCalls


@dataclass(frozen=True)
class SessionShared:
    registry: Registry
    executor: Executor
    parking: SuspendedCalls = field(default_factory=SuspendedCalls)
    tasks: Tasks = field(default_factory=Tasks)
    """Work that outlives the session that began it."""

    def release(self, caller: Caller) -> None:
        """End all that was kept for a caller's seat."""
        self.parking.abandon(caller.session_key)
        self.registry.release(caller)
