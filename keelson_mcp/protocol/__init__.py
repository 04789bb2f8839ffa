"""MCP on the wire: framing, JSON-RPC and protocol versions. It knows no tool and no transport."""
