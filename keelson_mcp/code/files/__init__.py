"""Which files a caller may use, and how they are decoded."""
