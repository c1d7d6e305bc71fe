"""Context parallelism. One device is the case in which both degrees are 1."""
