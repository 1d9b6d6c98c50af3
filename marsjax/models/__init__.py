"""One decoder for every supported family, with its LoRA adapters and its Hugging Face files."""
