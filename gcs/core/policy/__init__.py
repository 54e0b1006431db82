"""Who goes first, who is admitted where, and who makes way. `interface` is what the rest sees."""
