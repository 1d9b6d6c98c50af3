"""Whether a run fits its devices and how long it takes, worked out with none at hand."""
