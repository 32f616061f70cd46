"""What every other package stands on: reports, errors, files and array comparison."""
