"""From inputs to a dataset. Each folder has one kind's recipe and its plain reference."""
