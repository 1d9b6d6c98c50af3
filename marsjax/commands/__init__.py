"""The commands: their whole configs, and how each puts the other folders' parts together."""
