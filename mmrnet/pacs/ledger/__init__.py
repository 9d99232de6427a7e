"""The SQLite record of what has been found, scored and delivered."""
