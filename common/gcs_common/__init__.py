"""What client, daemon and agent share."""
