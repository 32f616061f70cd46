"""`check tokenizer`: a tokenizer against itself, its loaders, its model and a reference."""
