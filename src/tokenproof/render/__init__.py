"""Reports and progress as people and programs read them."""
