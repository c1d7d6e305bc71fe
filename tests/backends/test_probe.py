"""The first-use probe, on a stand-in for our kernel. test_vendors.py has it on the vendors'."""

import math
from dataclasses import replace

import pytest
import torch

import ringlet
from ringlet.backends import hopper, probe
from ringlet.backends.contract import MergingBackend
from ringlet.backends.reference import Reference
from ringlet.quantization import FP8
from tests.standins import standing_in
from tests.support.cases import noise


class Faulty(Reference, MergingBackend):
    def __init__(self, fault):
        self.fault = fault

    def forward(self, q, k, v, call):
        if isinstance(self.fault, Exception):
            raise self.fault
        if call.descales:
            assert call.descales.q.shape == call.descales.k.shape == (*q.shape[:2], k.shape[2])
            q, k, v = (
                x.bfloat16() * y[0, 0, 0] for x, y in zip((q, k, v), call.descales, strict=True)
            )
        out, lse = super().forward(q, k, v, call)
        out[0, -1, -1] *= 1.1 if self.fault == "one row" else 1
        out *= 1.1 if self.fault == "decoding" and q.shape[1] == 1 else 1
        lse[0, -1, -1] += 0.01 if self.fault == "one LSE" else 0
        return out.to(q.dtype), lse

    def forward_with_sinks(self, q, k, v, call, sinks):
        raise NotImplementedError

    def forward_onto(self, q, k, v, call, out, lse):
        out.copy_(super().forward(q, k, v, call)[0] / 2)
        lse += 0 if self.fault == "merged LSE" else math.log(2)


def problem(*features):
    sizes = dict.fromkeys(["batch", "queries", "keys", "heads", "kv_heads"], 1)
    place = {"device": torch.device("cpu"), "dtype": torch.bfloat16}
    return ringlet.Problem(
        **sizes, **place, head_size=16, value_size=16, features=frozenset(features)
    )


@pytest.mark.parametrize("fault", [None, "one row", "one LSE", "merged LSE"])
def test_a_single_wrong_row_fails_it(fault):
    reason = probe.probe(
        Faulty(fault), problem(*([] if fault else ["packed", "causal"])), "upgrade"
    )
    assert "is off by" in reason and reason.endswith("; upgrade") if fault else reason is None


@pytest.mark.parametrize("eight_bit", [None, FP8])
@pytest.mark.parametrize("fault", [None, "decoding"])
def test_a_fault_that_only_decoding_shows_fails_it(fault, eight_bit):
    reason = probe.probe(Faulty(fault), problem("window", "key_mask"), "upgrade", eight_bit)
    assert "is off by" in reason if fault else reason is None


def test_its_fp8_scores_fit_the_14_bits_of_hoppers_sums():
    class Summing(Faulty):
        def forward(self, q, k, v, call):
            queries, keys = (x.float().abs().flatten(0, 2) for x in (q, k))
            assert queries.equal(queries.round()) and keys.equal(keys.round())
            bits = keys.int()
            units = (bits & -bits).where(bits > 0, 512).amin(1)  # the lowest bit of each key
            assert (keys @ queries.amax(0) / units).max() < 2**14
            return super().forward(q, k, v, call)

    wide = replace(problem("packed"), head_size=256)
    assert probe.probe(Summing(None), wide, "upgrade", FP8) is None


def test_a_user_is_told_once_if_8_bits_fail_it(monkeypatch, caplog):
    backend = hopper.Hopper()
    monkeypatch.setattr(backend, "_why_probe_fails", lambda *_: "it is off by 1; upgrade")
    assert not any(backend.reads(FP8, problem()) for _ in range(2))
    assert caplog.messages == [
        "`hopper` computes on 16 bits, which is slower, because it is off by 1; upgrade."
    ]


def test_its_sample_is_long_enough_for_hopper_to_follow_steep_rows(monkeypatch):
    tiling = pytest.importorskip("ringlet.kernels.hopper.host.tiling")
    monkeypatch.setattr(probe._Probe, "verdict", lambda self: samples.append(self._sample))
    samples = []
    probe.probe(Faulty(None), problem(), "upgrade")
    [sample] = samples
    for width in (64, 80, 128, 192):
        variant = tiling.forward_variant((width, width), sample.queries, sample.keys, None)
        tiles = sample.heads * math.ceil(sample.queries / (64 * variant.groups))
        steps = math.ceil(sample.keys / variant.columns)
        *_, share, _, adapts = tiling.stream_k(tiles, steps, 132, may_share=True)
        assert share and adapts, variant


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("Triton Error [CUDA]: out of memory")]
)
def test_running_out_of_memory_is_raised_and_not_held_against_our_kernel(error):
    backend = Faulty(error)
    with pytest.raises(type(error), match="CUDA"):
        probe.probe(backend, problem("window"), "upgrade")
    backend.fault = None
    assert probe.probe(backend, problem("window"), "upgrade") is None


def test_nor_does_auto_keep_a_slower_choice_after_it():
    def full(*_, **__):
        raise torch.OutOfMemoryError("NPU out of memory")

    x = noise(1, 9, 2, 64).bfloat16()
    with standing_in("npu") as (_, module):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, "npu_fusion_attention", full)
            with pytest.raises(torch.OutOfMemoryError):
                ringlet.attention(x, x, x)
        assert ringlet.explain(x, x, x).backend == "npu"
