"""`inspect`: what a dataset or a plan holds."""
