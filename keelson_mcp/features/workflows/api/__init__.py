"""What the tools, commands and pages share, and the access that ribs and exposed workflows have to runs."""
