"""Packing, and the sharded GRPO update."""
