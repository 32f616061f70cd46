"""The recipe that turns text into token files."""
