"""The command line: each command's flags in, one call, and text out."""
