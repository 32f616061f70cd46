"""Reads a record of any known shape as a `Conversation`, and accounts for all its fields."""
