"""Reports: their figures in words, and those as terminal text or as a page."""
