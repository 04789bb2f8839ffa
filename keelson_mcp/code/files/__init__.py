"""Which files a caller may reach, and their text."""
