"""The public functions that join the parts."""
