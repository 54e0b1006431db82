"""The executor: runs tasks in a group's bundles, by talking straight to its nodes."""
