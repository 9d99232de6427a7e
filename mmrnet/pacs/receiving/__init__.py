"""Receiving images by C-STORE into the spool."""
