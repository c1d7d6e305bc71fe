"""`ringlet bench`."""
