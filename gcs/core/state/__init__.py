"""Groups, nodes and reservations, and the named transitions that alone change them."""
