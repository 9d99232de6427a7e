"""Which series of a study is read, and whether it is complete."""
