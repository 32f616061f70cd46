"""The commands that read stored data. Each takes any dataset, and returns a report."""
