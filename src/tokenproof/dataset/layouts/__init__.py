"""The file formats for ids. Each layout has a module here, and an entry in `table.LAYOUTS`."""
