"""Where a run works: its folders, its worktree, its sandbox and the processes in it."""

from keelson_mcp.features.workflows.workspace.factory import WorkspaceFactory, lock_mode
from keelson_mcp.features.workflows.workspace.leases import Leases
from keelson_mcp.features.workflows.workspace.run import RunWorkspace

__all__ = ["Leases", "RunWorkspace", "WorkspaceFactory", "lock_mode"]
