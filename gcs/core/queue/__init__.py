"""What waits, which of it is attempted next, and what a change could help."""
