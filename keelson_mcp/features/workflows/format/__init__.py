"""The workflow file format: types, loading, conditions and substitution. Nothing here does I/O."""
