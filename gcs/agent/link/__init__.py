"""The agent's connection to the daemon, and what it has been assigned."""
