"""`convert`: joining datasets, dropping documents and changing layouts, without tokenizing."""
