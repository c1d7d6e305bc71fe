"""The calls that take a whole model of diffusers or transformers."""
