"""The parts of an embedded host that its features own."""

from keelson_mcp.features.chat.feature import ChatFeature
from keelson_mcp.features.discovery.feature import DiscoveryFeature
from keelson_mcp.features.memory.feature import MemoryFeature
from keelson_mcp.features.models.feature import ModelsFeature
from keelson_mcp.features.ribs.feature import RibsFeature
from keelson_mcp.features.servers.feature import ServersFeature
from keelson_mcp.features.workflows.feature import WorkflowsFeature


def runs_of(host):
    return host.core.features[WorkflowsFeature].workflows.runs


def workflows_of(host):
    return host.core.features[WorkflowsFeature].workflows.catalog


def providers_of(host):
    return host.core.features[ModelsFeature].providers()


def chats_of(host):
    return host.core.features[ChatFeature].chats()


def index_of(host):
    return host.core.features[MemoryFeature].index()


def tool_search_of(host):
    return host.core.features[DiscoveryFeature].search()


def servers_of(host):
    return host.core.features[ServersFeature].servers


def ribs_of(host):
    return host.core.features[RibsFeature].ribs


def memory_of(host):
    return host.core.features[MemoryFeature].service()
