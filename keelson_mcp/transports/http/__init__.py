"""Streamable HTTP and WebSocket. `port` imports this package when the first connection arrives."""
