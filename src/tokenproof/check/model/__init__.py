"""`check model`: an exported model against its PyTorch original."""
