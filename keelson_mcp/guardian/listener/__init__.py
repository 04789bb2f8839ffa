"""Answers the system calls that seccomp traps, for the decisions that Landlock cannot make."""
