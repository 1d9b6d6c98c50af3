"""One decoder for every supported family, and its Hugging Face files."""
