"""How work is divided, encoded and launched."""
