"""Which project a folder belongs to, what it is called, and whether it is trusted."""
