"""How work is divided, encoded, launched and supervised, and what it learns of where it runs."""
