"""What the core says of itself: explanations, history, demand, nodes and statistics."""
