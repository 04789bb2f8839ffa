"""The home folder and the config that it holds."""
