"""The loop that owns the scheduler, and the state that it commits."""
