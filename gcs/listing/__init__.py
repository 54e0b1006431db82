"""States, order and searches, worked out once for both the command line and the dashboard."""
