"""Stored ids, ours or another tool's: a `Dataset` has `Split`s, which a layout reads and writes."""
