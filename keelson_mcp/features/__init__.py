"""The features that `host` plugs into the core. Each is a package with a `feature.setup`."""
