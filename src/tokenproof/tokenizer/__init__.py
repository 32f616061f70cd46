"""Tokenizers, faster engines for them, and the checks that both give the same ids."""
