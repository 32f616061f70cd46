"""`check weights`: is a fine-tuning in a saved file?"""
