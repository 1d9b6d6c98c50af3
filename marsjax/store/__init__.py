"""What marsjax keeps on disk: run folders, checkpoints and evaluations, and their lock."""
