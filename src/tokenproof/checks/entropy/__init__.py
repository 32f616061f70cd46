"""Checks on stored entropies, and the patches that they give."""
