"""`check server`: is the model that is served the one that was trained?"""
