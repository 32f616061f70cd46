"""`check overlap`: exact copies in a dataset, and the words that it shares with a benchmark."""
