"""`diff`: two datasets, record by record."""
