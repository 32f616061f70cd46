"""Checks on token files, ours and other tools'."""
