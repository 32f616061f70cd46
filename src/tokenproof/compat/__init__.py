"""Older tools' names, so that their users change only an import line."""
