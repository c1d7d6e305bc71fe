"""Which keys each query sees. Masks know nothing of kernels or ranks."""
