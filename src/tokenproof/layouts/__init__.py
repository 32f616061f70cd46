"""The ways token ids are stored on disk, each reader beside its writer."""
