"""Attention for Hopper GPUs, in Gluon. docs/kernels.md explains the design."""
