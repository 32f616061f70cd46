"""Files of records with named fields, one module per format, reader beside writer."""
