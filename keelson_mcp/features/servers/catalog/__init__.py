"""Each server's tools, prompts and resources, stored so that listing them starts no process."""
