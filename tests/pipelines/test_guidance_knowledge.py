"""What `cfg_degree` takes for known of diffusers' models is true of each."""

import inspect

import pytest
import torch
from torch.utils._pytree import tree_leaves

from ringlet.diffusers.guidance import known_models
from ringlet.diffusers.guidance.batches import Batch
from ringlet.diffusers.guidance.outputs import ONE_TENSOR, take_apart
from ringlet.diffusers.guidance.survey import Survey
from ringlet.diffusers.internals import VERSION
from tests.support import oracle
from tests.support.cases import noise
from tests.sweeps.tiny_diffusers import build, cases_of, input_for, model_classes

KINDS = sorted(known_models.SAMPLEWISE | known_models.RETURN_ONE_TENSOR)
# Their residuals or masks are laid out in ways that aren't known.
WHOLE = {"ZImageTransformer2DModel with a ControlNet"}


def in_order(model, given):
    names = inspect.signature(model.forward).parameters
    return {name: given[name] for name in names if name in given} | {"return_dict": False}


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_a_listed_model(kind):
    if kind not in model_classes():
        pytest.skip("not in this diffusers")
    if not (names := cases_of(kind)) and VERSION < (0, 43):
        pytest.skip("its tiny case needs a later diffusers")
    assert names
    for name in names:
        model = build(name)
        given = in_order(model, input_for(name))
        if kind == "HunyuanDiT2DModel":  # It empties this list.
            given["controlnet_block_samples"] = None
        if not known_models.is_known_call(kind, given):
            continue
        leaves = tree_leaves(given)
        versions = [getattr(x, "_version", None) for x in leaves]
        form, whole = take_apart(model(**given))
        assert Survey(model).obstacle is None
        assert [getattr(x, "_version", None) for x in tree_leaves(given)] == versions
        assert (form == ONE_TENSOR) == (kind in known_models.RETURN_ONE_TENSOR)
        batch = Batch(kind, given)
        assert batch.size == 1 + (kind in known_models.SAMPLEWISE and name not in WHOLE), name
        if batch.size > 1:
            parts = [take_apart(model(**batch.arguments_of(range(n, n + 1))))[1] for n in (0, 1)]
            joined = (
                [*parts[0], *parts[1]] if form.is_list else map(torch.cat, zip(*parts, strict=True))
            )
            for found, expected in zip(joined, whole, strict=True):
                assert oracle.relative_error(found, expected) < 1e-5, name


def test_only_arguments_that_are_known_to_carry_the_batch_are_cut():
    given = {"hidden_states": noise(2, 2, 4), "img_ids": noise(2, 3), "timestep": noise(2)}
    own = Batch("FluxTransformer2DModel", given).arguments_of(range(1, 2))
    assert [len(x) for x in own.values()] == [1, 2, 1]
    for unknown in [
        {"joint_attention_kwargs": {"regions": noise(2, 3)}},
        {"joint_attention_kwargs": {"lengths": [3, 4]}},
        {"encoder_hidden_states": noise(4, 5, 3)},
    ]:
        assert Batch("FluxTransformer2DModel", given | unknown).size == 1
    assert Batch("YourOwnModel", given).size == 1
