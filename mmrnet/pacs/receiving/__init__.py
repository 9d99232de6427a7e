"""Receives images by C-STORE and stores them in the node's spool folder."""
