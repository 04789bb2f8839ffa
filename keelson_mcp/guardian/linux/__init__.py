"""The kernel's interfaces: Landlock, seccomp, system call arguments, and file operations by descriptor."""
