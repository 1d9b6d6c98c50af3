"""The fused loss and attention: a signature each, and a file for each back end."""
