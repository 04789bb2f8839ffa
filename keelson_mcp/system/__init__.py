"""Files, HTTP clients and regular expressions, used safely. It knows nothing of the product."""
