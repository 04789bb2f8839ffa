"""The bounds of a script."""

CODE_LENGTH = 100_000
TOTAL_SECONDS = 300
"""With its calls, but without the time that they wait for an approval."""
COMPUTE_SECONDS = 10
MEMORY_BYTES = 256 * 1024 * 1024
CALLS = 200
CALLS_AT_ONCE = 8
SCRIPTS_AT_ONCE = 8
MESSAGE_BYTES = 8 * 1024 * 1024
"""Of one call's arguments, or of the last value, on the way to the host."""
