"""Checkpoints, chains and accounts, encrypted, on SQLite or Redis."""
