"""Context parallelism: which rank holds what, and the exchanges between ranks."""
