"""The training loader: samples in a seeded order, resumable at any step."""
