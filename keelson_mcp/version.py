"""The version, alone in a module so that the shim can read it at no cost."""

VERSION = "0.1.0"
