"""OpenTelemetry spans for calls."""
