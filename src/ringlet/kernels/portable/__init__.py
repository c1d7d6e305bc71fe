"""Attention in plain Triton, for any GPU that Triton serves. docs/architecture.md explains it."""
