"""`trace`: from a training step to the input lines of its documents, and back."""
