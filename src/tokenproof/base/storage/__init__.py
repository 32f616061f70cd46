"""Files wherever they are: on this machine, in a bucket, or on the web."""
