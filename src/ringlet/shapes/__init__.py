"""The built-in model: a small FLUX that draws coloured shapes. It isn't part of the interface."""
