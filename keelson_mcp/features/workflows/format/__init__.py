"""The workflow file: its types, its loader, its conditions and its substitution. All of it is pure."""
