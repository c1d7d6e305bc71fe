"""The scripts that time a step cache and the checks among ranks run what they say that they do."""

from unittest import mock

import torch

import ringlet
from benchmarks import checks, step_cache
from ringlet.parallel.mesh import mesh_for


def computed_steps(loop):
    layer = loop.func.transformer.single_transformer_blocks[-1].proj_out
    with mock.patch.object(torch.nn.functional, "linear", wraps=torch.nn.functional.linear) as spy:
        loop()
    return sum(call.args[1] is layer.weight for call in spy.call_args_list)


def test_the_step_cache_skips_no_step_and_then_all_but_the_first():
    counts = []

    def race(loops, *_):
        counts.extend(map(computed_steps, loops.values()))
        return dict.fromkeys(loops, 1.0)

    with (
        mock.patch.object(torch.cuda, "is_available", lambda: False),
        mock.patch.object(step_cache, "race", race),
        mock.patch.object(step_cache, "_STEPS", 3),
        mock.patch.object(ringlet, "compile"),
    ):
        step_cache.main([])
    assert counts == [3, 3, 1]


def time_three_headers():
    mesh = mesh_for(ringlet.ContextParallelConfig(ulysses_degree=2))
    with (
        mock.patch.object(checks, "_HEADERS", 3),
        mock.patch.object(mesh.agreement, "check", wraps=mesh.agreement.check) as spy,
    ):
        checks.seconds_for_header(mesh)
    assert spy.call_count == 1 + 3


def test_the_header_is_timed_between_ranks(ranks):
    ranks(2).run(time_three_headers)


def test_the_other_checks_see_the_input_and_the_weights():
    with mock.patch.object(checks, "race", lambda calls, *_: [call() for call in calls.values()]):
        verdict, has_changed, sums = checks.seconds_for_model(torch.device("cpu"), ranks=2)
    assert verdict == 1 and not has_changed and "checksum" in sums["proj_out.weight"]
