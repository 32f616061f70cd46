"""Checks, each of which compares something with its reference."""
