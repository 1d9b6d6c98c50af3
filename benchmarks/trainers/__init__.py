"""The same GRPO steps in each trainer. `benchmarks/peers.py` runs each in its own environment."""
