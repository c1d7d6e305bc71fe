"""Attention in plain Triton, for any GPU that Triton serves. docs/kernels.md explains it."""
