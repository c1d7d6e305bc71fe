"""What the Hopper and the portable kernels share."""
