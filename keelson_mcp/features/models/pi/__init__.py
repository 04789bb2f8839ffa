"""Pi as a provider. `extension.js` gives it the host's tools."""
