"""FLUX's own fusions. Models that are built from the same blocks get them too."""
