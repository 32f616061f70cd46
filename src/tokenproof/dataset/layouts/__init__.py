"""The ways in which ids are stored. A layout is one file here, and one entry in `table.LAYOUTS`."""
