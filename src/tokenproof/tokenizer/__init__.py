"""Text to ids: the reference, the faster engine, and the proof between them."""
