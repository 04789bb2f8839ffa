"""How clients reach the host. This module stays empty, because the shim imports it."""
