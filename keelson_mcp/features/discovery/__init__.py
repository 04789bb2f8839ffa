"""What an agent looks up when it needs it, and so need not hold in its context."""
