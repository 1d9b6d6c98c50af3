"""The Python tool: model-written code in a sandbox."""
