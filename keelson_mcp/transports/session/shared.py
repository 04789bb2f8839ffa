"""What all sessions share."""

import asyncio
from dataclasses import dataclass, field

from keelson_mcp.contract.caller import Caller
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.tools.executor import Executor
from keelson_mcp.tools.registry import Registry
from keelson_mcp.transports.session.reply_channel import SuspendedCalls
from keelson_mcp.transports.vigil import Vigil


@dataclass(frozen=True)
class SessionShared:
    registry: Registry
    executor: Executor
    parking: SuspendedCalls = field(default_factory=SuspendedCalls)
    vigil: Vigil = field(default_factory=Vigil)
    tasks: Tasks = field(default_factory=Tasks)
    """Work that outlives the session that began it."""

    def stay_awake(self) -> None:
        """A call begins or ends."""
        if self.vigil.note():
            asyncio.get_running_loop().call_soon(self._poll)

    def _poll(self) -> None:
        if self.vigil.goes_on():  # A loop that has a callback to run only glances at its descriptors.
            asyncio.get_running_loop().call_soon(self._poll)

    def release(self, caller: Caller) -> None:
        """End all that was kept for a caller's seat."""
        self.parking.abandon(caller.session_key)
        self.registry.release(caller)
