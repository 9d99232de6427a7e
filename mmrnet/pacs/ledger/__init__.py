"""Keeps the SQLite record of which studies were found, scored and delivered."""
