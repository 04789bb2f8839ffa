"""Gateways: servers that speak OpenAI's Responses or Chat Completions. The host runs the tool loop."""
