"""Flags, the training loop and the run folder: where host and device meet."""
