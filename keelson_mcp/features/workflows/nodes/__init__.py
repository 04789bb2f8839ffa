"""What each kind of node does, in one attempt. When and how often it runs is the engine's matter."""

from keelson_mcp.features.workflows.nodes.kinds import Nodes

__all__ = ["Nodes"]
