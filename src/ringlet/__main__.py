"""`python -m ringlet`, which is also how `torchrun -m ringlet` starts it."""

from .cli import main

main()
