"""Servers that are reached by URL: over Streamable HTTP, WebSocket or the older HTTP with SSE."""
