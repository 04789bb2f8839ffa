"""MCP on the wire: framing, JSON-RPC and the two eras. It knows no tool and no transport."""
