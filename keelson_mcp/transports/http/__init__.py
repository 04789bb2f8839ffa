"""Streamable HTTP and WebSocket. `port` imports the other modules when the first connection arrives."""
