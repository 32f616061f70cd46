"""`trace`: between training steps and the lines that they came from."""
