"""Tables: files of records with named fields. Each format has one module to read and write it."""
