"""Requirements, labels, quantities, limits and errors, and the rules that validate them."""
