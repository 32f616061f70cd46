"""Who does the tasks: processes on this machine, or a Ray cluster."""
