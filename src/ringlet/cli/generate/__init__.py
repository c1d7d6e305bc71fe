"""`ringlet generate`."""
