"""Checks on BERT samples, ours and other tools'."""
