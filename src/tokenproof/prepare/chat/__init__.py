"""Conversations as fine-tuning data, with the ids that a server would send."""
