"""Reads and writes stored token ids. A `Dataset` has `Split`s, each stored in a layout."""
