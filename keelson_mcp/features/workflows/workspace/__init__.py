"""The places where runs and leases work: folders, worktrees, sandboxes and their processes."""
