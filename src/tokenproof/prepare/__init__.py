"""The `prepare` commands. Each subpackage has one kind's recipe and its plain reference."""
