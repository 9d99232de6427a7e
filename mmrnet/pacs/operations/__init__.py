"""Tells an administrator how a batch or a node is doing: `mmrnet status` and its checks."""
