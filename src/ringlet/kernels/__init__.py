"""Our own GPU kernels. Importing a subpackage imports Triton."""
