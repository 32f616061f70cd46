"""The recipe that scores bytes with the Byte Latent Transformer's entropy model."""
