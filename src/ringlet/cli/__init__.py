"""The `ringlet` command."""

import typer

from ..common.errors import EXPECTED, one_line
from .bench.command import bench
from .check import check
from .generate.command import generate
from .info import info
from .plan import plan

app = typer.Typer(
    help="Attention for PyTorch on the fastest kernel at hand, on one device or across many.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (generate, bench, plan, check, info):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="ringlet")
    except EXPECTED as error:
        raise SystemExit(f"Error: {one_line(error)}") from None
