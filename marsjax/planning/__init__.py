"""`marsjax plan`: whether a run fits its devices and how long it takes, with no device at hand."""
