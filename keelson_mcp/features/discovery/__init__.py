"""Tool search, the manual, call history and large results: what agents look up on demand."""
