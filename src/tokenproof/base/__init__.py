"""Shared by all other packages: reports, errors, files, storage and array comparison."""
