"""Where a run works: its folders, its worktree, its sandbox and the processes in it."""

from keelson_mcp.workflows.site.leases import Leases
from keelson_mcp.workflows.site.run import RunSite
from keelson_mcp.workflows.site.sites import Sites, lock_mode

__all__ = ["Leases", "RunSite", "Sites", "lock_mode"]
