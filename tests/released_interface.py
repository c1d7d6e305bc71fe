"""What programs can see of Ringlet, as JSON: python -m tests.released_interface

`released_interface.json` is this script's output for the last release.
"""

import dataclasses
import inspect
import json

import torch
import typer

import ringlet
import ringlet.conformance
import ringlet.diffusers
from ringlet.backends.registry import _ALIASES, BUILT_IN
from ringlet.cli import app
from ringlet.cli.bench.workloads import PRESETS
from ringlet.cli.known_jobs import STEPS


def parameters(function):
    """Those that may go by position, in order, and then each one's default."""
    found = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    return {
        "positional": [x.name for x in found if x.kind <= x.VAR_POSITIONAL],
        "defaults": {
            x.name: "required" if x.default is x.empty else repr(x.default) for x in found
        },
    }


def members(kind):
    own = [base for base in kind.__mro__ if base.__module__.startswith("ringlet")]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(names)


def seen_by_a_backend():
    """The objects that a registered backend finds in its arguments."""
    seen = {}

    class Watcher(ringlet.Backend):
        name, features = "watcher", frozenset({"causal", "packed", "dropout"})

        def accepts(self, block):
            seen["block"] = block
            return True

        def reads(self, dtype, problem):
            return True

        def forward(self, q, k, v, call):
            seen.update(
                {
                    x: getattr(call, x)
                    for x in ("packing", "dropout", "descales")
                    if getattr(call, x)
                }
            )
            return q.float(), q.float()[..., 0].mT

    x = torch.zeros(4, 1, 8).to(torch.float8_e4m3fn)
    ringlet.register_backend(Watcher())
    try:
        ringlet.attention(x[None], x[None], x[None], causal=True, backend="watcher")
        options = {"layout": "thd", "cu_seqlens_q": torch.tensor([0, 4]), "dropout_p": 0.5}
        ringlet.attention(x, x, x, backend="watcher", **options)
    finally:
        del ringlet.backends.registry.BACKENDS["watcher"]
    return seen


def interface():
    x = torch.zeros(1, 1, 1, 8)
    objects = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (ringlet, ringlet.conformance, ringlet.diffusers)
        for name in module.__all__
    }
    objects |= {name: type(value) for name, value in seen_by_a_backend().items()}
    objects["explanation"] = type(ringlet.explain(x, x, x))
    names = {name: members(x) for name, x in objects.items() if inspect.isclass(x)}
    names["a sharding"] = [
        n for n in vars(ringlet.Sharding(ringlet.ParallelConfig(), 1)) if n[0] != "_"
    ]
    names |= {
        "backends": [*BUILT_IN, *_ALIASES],
        "bench presets": [*PRESETS],
        "plan models": [*STEPS],
    }

    functions = {name: x for name, x in objects.items() if name.startswith("ringlet.")}
    del functions["ringlet.UnsupportedError"]
    for name, kind in objects.items():
        methods = {member: getattr(kind, member, None) for member in names.get(name, [])}
        functions |= {
            f"{name}.{member}": x for member, x in methods.items() if inspect.isroutine(x)
        }
    signatures = {name: parameters(function) for name, function in functions.items()}
    for name, command in typer.main.get_command(app).commands.items():
        flags = {flag: x for x in command.params for flag in (*x.opts, *x.secondary_opts)}
        signatures[f"ringlet {name}"] = {
            "positional": [flag for flag in flags if flag[0] != "-"],
            "defaults": {
                flag: "required" if x.required else str(x.default) for flag, x in flags.items()
            },
        }
    return {"names": names, "signatures": signatures}


if __name__ == "__main__":
    tables = [
        f'"{title}": {{\n' + ",\n".join(f'"{name}": {json.dumps(x)}' for name, x in table.items())
        for title, table in interface().items()
    ]
    print("{" + "\n},\n".join(tables) + "\n}}")
