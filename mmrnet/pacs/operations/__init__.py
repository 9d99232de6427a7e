"""The status and health of a batch or a node."""
