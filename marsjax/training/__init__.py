"""The training loop, and what runs beside it: saving, evaluating, profiling and progress."""
