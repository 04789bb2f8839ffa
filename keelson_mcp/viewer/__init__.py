"""The viewer: its page, and the HTTP routes that derive from blocks and snapshots."""
