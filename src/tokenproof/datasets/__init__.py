"""Opening stored data, ours or another tool's. `opening.open_dataset` is the way in."""
