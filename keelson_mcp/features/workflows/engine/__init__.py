"""Executes runs: scheduling, storage, pauses, resumption and cancellation."""
