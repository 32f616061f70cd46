"""`convert`: from datasets to another dataset, without tokenizing again."""
