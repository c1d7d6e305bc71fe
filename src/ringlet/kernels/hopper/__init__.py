"""Attention for Hopper GPUs, in Gluon. docs/architecture.md explains the design."""
