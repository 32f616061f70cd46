"""The kinds of data. Each folder has one kind's recipe, plain reference, checks and figures."""
