"""The command line: flags in, a rendered report and an exit status out."""
