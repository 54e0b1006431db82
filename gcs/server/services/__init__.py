"""The handlers of the daemon's gRPC services."""
