"""The ways in. This module stays empty, because the shim imports it."""
