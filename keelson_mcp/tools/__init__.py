"""The registry of tools, and the one executor that every call goes through."""
