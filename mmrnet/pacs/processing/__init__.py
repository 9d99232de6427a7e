"""Finds studies, waits until they are complete, and scores them, for a batch or a node."""
