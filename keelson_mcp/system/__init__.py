"""Files, HTTP clients, regular expressions and background tasks. It knows nothing of the product."""
