"""Starts other people's programs confined by the kernel, and makes sure that none outlives the host.

A caller gives the `Guardian` a `Launch` and gets back a `Process`:

1. `plan` turns the launch into a `Plan`. `runtimes` finds what the command needs, `profile` refuses
   dangerous grants, and `project_guard` closes the files in a writable folder that other programs run.
2. `linux` turns the plan into a Landlock ruleset and seccomp filters.
3. `supervisor`, a separate process, forks the child, applies them, and later ends all its descendants.
4. While the child runs, `listener` answers its trapped system calls, `proxy` limits it to its listed hosts,
   and `denials` records and explains what was refused. `processes` owns these for each child.
"""

from keelson_mcp.guardian.guardian import Guardian
from keelson_mcp.guardian.launch import Enforcement, Launch, Sandbox
from keelson_mcp.guardian.linux.kernel import Kernel
from keelson_mcp.guardian.plan import Plan
from keelson_mcp.guardian.processes.process import Process

__all__ = ["Enforcement", "Guardian", "Kernel", "Launch", "Plan", "Process", "Sandbox"]
