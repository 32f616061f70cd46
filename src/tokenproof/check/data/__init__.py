"""`verify`, and its checks on a split of ids from any source."""
