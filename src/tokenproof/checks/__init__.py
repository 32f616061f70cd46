"""Checks compare things that should agree. Each returns a report and prints nothing."""
