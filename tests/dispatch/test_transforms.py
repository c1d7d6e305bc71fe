"""Arguments that only look like tensors, and torch's function transforms: right, or refused."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import ringlet
from tests.support import oracle
from tests.support.cases import ALL_BACKENDS, noise, on

Q, K, V, TANGENT = noise(4, 2, 4, 2, 8).double()


def heads_first(queries, keys):
    return noise(2, 4, queries, 8).double(), *noise(2, 2, 2, keys, 8, seed=1).double()


@pytest.mark.parametrize("lengths", [(3, 5), (4, 4), (1, 6)], ids=str)
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_a_causal_bias_is_a_band_and_no_dense_mask(bias, lengths):
    qkv = [x.requires_grad_() for x in heads_first(*lengths)]
    offset = lengths[1] - lengths[0] if bias is causal_lower_right else 0
    visible = torch.ones(lengths, dtype=torch.bool).tril(offset)
    expected = oracle.attention(*(x.transpose(1, 2) for x in qkv), mask=visible)[0].transpose(1, 2)
    with ringlet.use_backend("cpu"):  # It takes no dense mask.
        out = ringlet.scaled_dot_product_attention(*qkv, bias(*lengths), enable_gqa=True)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), qkv) for x in (out, expected))
    )


def test_a_causal_bias_that_does_not_fit_is_refused():
    q, k, v = (x[:, :2] for x in heads_first(3, 5))
    with pytest.raises(ValueError, match=r"3 queries and 4 keys.*causal_lower_right\(3, 5\)"):
        ringlet.scaled_dot_product_attention(q, k, v, causal_lower_right(3, 4))
    with pytest.raises(ValueError, match="is_causal is True"):
        ringlet.scaled_dot_product_attention(q, k, v, causal_lower_right(3, 5), is_causal=True)
    with pytest.raises(TypeError, match=r"mask is a CausalBias.*causal=True"):
        ringlet.attention(q, k, v, layout="bhsd", mask=causal_lower_right(3, 5))
    torch.testing.assert_close(
        ringlet.attention(q, k, v, layout="bhsd", causal=True),
        F.scaled_dot_product_attention(q, k, v, causal_lower_right(3, 5)),
    )


class Diagonal(torch.Tensor):
    """A user's own bias, made as torch's are."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch._C._nn.scaled_dot_product_attention:
            return args[2]
        return super().__torch_function__(function, types, args, kwargs)


def test_a_mask_that_gives_itself_a_meaning_keeps_it(monkeypatch):
    mask = torch.zeros(2, 2).as_subclass(Diagonal)
    assert ringlet.scaled_dot_product_attention(Q, K, V, mask).equal(V)
    monkeypatch.setattr(F, "scaled_dot_product_attention", ringlet.scaled_dot_product_attention)
    assert F.scaled_dot_product_attention(Q, K, V, mask).equal(V)


def test_nested_and_sparse_tensors_are_refused_with_advice_that_works():
    rows, offsets = Q.flatten(0, 1), torch.tensor([0, 3, 8])
    x = torch.nested.nested_tensor_from_jagged(rows, offsets)
    for call in (ringlet.attention, ringlet.scaled_dot_product_attention):
        with pytest.raises(TypeError, match=r"nested tensor.*values\(\).*offsets\(\)"):
            call(x, x, x)
    out = ringlet.attention(*[x.values()] * 3, layout="thd", cu_seqlens_q=x.offsets())
    torch.testing.assert_close(out, oracle.attention(*[rows[None]] * 3, cu_seqlens_q=offsets)[0][0])
    mask = torch.eye(4, dtype=torch.bool).to_sparse()
    with pytest.raises(TypeError, match=r"mask\.to_dense\(\)"):
        ringlet.attention(Q, K, V, mask=mask)
    torch.testing.assert_close(ringlet.attention(Q, K, V, mask=mask.to_dense()), V)


def by_dual_tensors(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


FORWARD_MODES = {
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x.cos(),))[1],
    "forward_ad": by_dual_tensors,
    "jacfwd": lambda function, x: torch.func.jacfwd(function)(x),
    "jvp of vmap": lambda function, x: FORWARD_MODES["jvp"](torch.vmap(function), x[None]),
}


@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "sinks"])
@pytest.mark.parametrize("mode", FORWARD_MODES)
def test_a_tangent_is_refused(mode, name):
    given = {"q": Q, "k": K, "v": V, "mask": TANGENT[0, :, 0, :4], "sinks": TANGENT[0, 0, :, 0]}
    with pytest.raises(ringlet.UnsupportedError, match=f"{name} has a tangent.*SDPBackend.MATH"):
        FORWARD_MODES[mode](lambda x: ringlet.attention(**given | {name: x}), given[name])


@pytest.mark.parametrize("place", [*ALL_BACKENDS[1:], on("reference")])
def test_a_tangent_is_refused_once_the_call_is_prepared(place):
    q, k, v = noise(3, 1, 2, 4, 64).to(place["device"], place["dtype"])
    with ringlet.use_backend(place["backend"]):
        ringlet.scaled_dot_product_attention(q, k, v)
        with pytest.raises(ringlet.UnsupportedError, match="q has a tangent"):
            by_dual_tensors(lambda x: ringlet.scaled_dot_product_attention(x, k, v), q)


def test_a_tangent_of_the_outputs_gradient_is_refused():
    out = ringlet.attention(q := Q.clone().requires_grad_(), K, V, backend="reference")
    with pytest.raises(ringlet.UnsupportedError, match="gradient has a tangent"):
        by_dual_tensors(lambda dout: torch.autograd.grad(out, q, dout)[0], V)


@pytest.mark.parametrize("mode", FORWARD_MODES)
def test_attention_that_the_tangent_passes_by_still_runs(mode):
    found, expected = (
        FORWARD_MODES[mode](lambda x, attend=attend: x * attend(Q * 2, K, V), TANGENT)
        for attend in (ringlet.attention, lambda *qkv: oracle.attention(*qkv)[0])
    )
    torch.testing.assert_close(found, expected)


def test_a_second_derivative_is_refused_and_the_advice_gives_both():
    def second(attend):
        q = Q.clone().requires_grad_()
        [first] = torch.autograd.grad(attend(q).square().sum(), q, create_graph=True)
        return torch.autograd.grad(first.square().sum() + q.sum(), q)

    def advised(q):
        with sdpa_kernel(SDPBackend.MATH):
            qkv = (x.transpose(1, 2) for x in (q, K, V))
            return F.scaled_dot_product_attention(*qkv).transpose(1, 2)

    with pytest.raises(ringlet.UnsupportedError, match=r"no second derivative.*SDPBackend\.MATH"):
        second(lambda q: ringlet.attention(q, K, V, backend="reference"))
    first = torch.func.grad(lambda q: ringlet.attention(q, K, V).square().sum())
    with pytest.raises(ringlet.UnsupportedError, match="no second derivative"):
        torch.func.grad(lambda q: first(q).sum())(Q)
    for derive in (second, lambda attend: by_dual_tensors(attend, Q)):
        torch.testing.assert_close(derive(advised), derive(lambda q: oracle.attention(q, K, V)[0]))


REVERSE_MODES = {
    "vmap": lambda attend: torch.vmap(attend)(torch.stack([Q, TANGENT])),
    "grad": lambda attend: torch.func.grad(lambda q: attend(q).square().sum())(Q),
    "jacrev": lambda attend: torch.func.jacrev(lambda q: attend(q).sum((0, 2, 3)))(Q),
    "vmap of grad": lambda attend: torch.vmap(torch.func.grad(lambda q: attend(q).square().sum()))(
        torch.stack([Q, TANGENT])
    ),
    "backward of vmap": lambda attend: torch.autograd.grad(
        torch.vmap(attend)(q := torch.stack([Q, TANGENT]).requires_grad_()).square().sum(), q
    ),
}


@pytest.mark.parametrize("mode", REVERSE_MODES)
def test_vmap_and_reverse_mode_transforms(mode):
    def masked(attend):
        return lambda q: attend(q, K, V, causal=True, mask=q[0, :, 0, :4], sinks=q[0, 0, :, 0])

    torch.testing.assert_close(
        REVERSE_MODES[mode](masked(ringlet.attention)),
        REVERSE_MODES[mode](masked(lambda *qkv, **options: oracle.attention(*qkv, **options)[0])),
    )


def test_batched_gradients_point_to_jacrev():
    out = ringlet.attention(q := Q.clone().requires_grad_(), K, V, backend="reference")
    with pytest.raises(ringlet.UnsupportedError, match=r"is_grads_batched.*torch\.func\.jacrev"):
        torch.autograd.grad(out, q, torch.stack([V, K]), is_grads_batched=True)
