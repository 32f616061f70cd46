"""`verify` and `inspect` on chat data."""
