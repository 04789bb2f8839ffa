"""What a sandbox denied, whether it matters, and which grant would allow it."""
