"""A model with a backend can be saved whole and copied."""

import copy
import io

import torch

import ringlet
from ringlet.diffusers.plans import PLANS
from tests.support import denoisers
from tests.support.denoisers import build, input_for
from tests.support.processes import preloaded
from tests.support.watching import watching_attention

# It loads the models before anything else imports Ringlet, as a user's next program would.
LOADER = """
import sys, torch
assert "ringlet" not in sys.modules
torch.set_grad_enabled(False)
saved = torch.load(path, weights_only=False)
torch.save({name: model(**given)[0] for name, (model, given) in saved.items()}, path)
"""


def run(model, name):
    with watching_attention() as plans:
        output = model(**input_for(name))[0]
    return output, {plan.backend.name for plan in plans}


@torch.no_grad()
def test_every_class_is_saved_and_copied_with_its_backend(tmp_path):
    names = [name for name in PLANS if denoisers.available(name)]
    saved, expected = {}, {}
    for name in names:
        model = build(name)
        ringlet.set_attention_backend(model, "reference", quantize=name.startswith("Flux2"))
        expected[name], saved[name] = model(**input_for(name))[0], (model, input_for(name))
    torch.save(saved, path := tmp_path / "models.pt")
    process = preloaded().Process(target=exec, args=(LOADER, {"path": path}))
    process.start()
    process.join()
    assert process.exitcode == 0
    torch.testing.assert_close(torch.load(path), expected, rtol=0, atol=1e-6)


@torch.no_grad()
def test_a_copy_keeps_the_backend_and_can_drop_it_alone():
    for name in ("SD3Transformer2DModel", "MochiTransformer3DModel"):
        model = build(name)
        stock = model(**input_for(name))[0]
        ringlet.set_attention_backend(model, "reference")
        torch.save(model, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for twin in (loaded, copy.deepcopy(model)):
            torch.testing.assert_close(run(twin, name)[0], stock, rtol=0, atol=1e-5)
            assert run(twin, name)[1] == {"reference"}
            twin.reset_attention_backend()
            assert run(twin, name)[0].equal(stock) and not run(twin, name)[1]
        assert run(model, name)[1] == {"reference"}
