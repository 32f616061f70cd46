"""The checks that `verify` makes on a split, whatever holds it."""
