"""Folders that `convert` made from other datasets, without tokenizing."""
