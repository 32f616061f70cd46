"""`check trainer`: compares one step of a user's trainer with a plain reference."""
