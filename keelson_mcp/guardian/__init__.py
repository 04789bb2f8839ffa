"""Starts other people's programs confined by the kernel, and sees that none outlives the host."""

from keelson_mcp.guardian.guardian import Guardian
from keelson_mcp.guardian.launch import Enforcement, Launch, Sandbox
from keelson_mcp.guardian.linux.kernel import Kernel
from keelson_mcp.guardian.plan import Plan
from keelson_mcp.guardian.processes.process import Process

__all__ = ["Enforcement", "Guardian", "Kernel", "Launch", "Plan", "Process", "Sandbox"]
