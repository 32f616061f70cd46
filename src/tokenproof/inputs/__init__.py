"""Reading documents from users' files, one module per format."""
