"""Dropout on shards: a mask of its own on each rank, and generators that stay in step."""

import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ringlet
from ringlet import ContextParallelConfig as Config
from tests.support.decoders import batch, decoder


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(lora_dropout=0.5, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config).train()


def lora_steps():
    """The adapter comes after enabling, and the shards have 12 and 11 tokens."""
    model, ids, masks, results = decoder("llama"), batch("plain")[0]["input_ids"], [], []
    ringlet.enable_parallelism(model, Config(2))
    model = with_lora(model)
    first = model.get_base_model().model.layers[0].self_attn.q_proj.lora_A.default
    first.register_forward_pre_hook(lambda _, args: masks.append(args[0] != 0))
    for checkpoints in (False, True):
        if checkpoints:
            model.gradient_checkpointing_enable()
        model.zero_grad()
        torch.manual_seed(2)
        # The second call is too short to share, and its backward comes first.
        loss = model(ids, labels=ids).loss + model(ids[:, :3], labels=ids[:, :3]).loss
        loss.backward()
        results.append((loss.detach(), first.weight.grad.clone(), torch.randn(3)))
    torch.testing.assert_close(*results)
    return masks[0], masks[1], results[0][2]


def assert_independent(a, b):
    a, b = (x.flatten()[: min(a.numel(), b.numel())] for x in (a, b))
    for share in (a, b, a == b):  # Of 1,000 or more, so 0.08 is five standard deviations.
        assert share.float().mean().item() == pytest.approx(0.5, abs=0.08)


def test_lora_dropout_under_checkpointing(ranks):
    sharded, whole, later = zip(*ranks(2).run(lora_steps), strict=True)
    assert_independent(*sharded)
    assert whole[0].equal(whole[1]) and not whole[0].all()
    assert later[0].equal(later[1])


class Block(nn.Module):
    def __init__(self, mesh):
        from ringlet.attachments import Attachments

        super().__init__()
        self.tokens, self.text, self.timestep = (nn.Dropout(0.5) for _ in range(3))
        self.linear = nn.Linear(4, 4)
        nn.utils.parametrize.register_parametrization(self.linear, "weight", nn.Dropout(0.5))
        self.attachments = Attachments(self, mesh)

    def forward(self, x):
        self.attachments.refresh([self], whole=[self.text])
        tokens = checkpoint(lambda x: self.tokens(x).square(), x, use_reentrant=False)
        return tokens, self.text(x[:, :8]), self.timestep(x[:, 0]), self.linear.weight


def block_steps(compiled, device="cpu"):
    from ringlet.parallel.mesh import mesh_for

    torch.manual_seed(0)
    block = Block(mesh := mesh_for(Config(2))).to(device)
    x = torch.ones(2, 40 - mesh.rank, 16, device=device, requires_grad=True)
    backend = "aot_eager" if device == "cpu" else "inductor"
    run = torch.compile(block, fullgraph=True, backend=backend) if compiled else block
    tokens, *whole = run(x)
    tokens.sum().backward()
    assert set(tokens.unique().tolist()) == {0, 4} and x.grad.equal(2 * tokens)
    assert_independent(tokens != 0, run(x)[0] != 0)
    block.attachments.remove()
    assert type(block.tokens) is nn.Dropout
    return tokens.cpu() != 0, [x.detach().cpu() for x in (*whole, torch.randn(3, device=device))]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("compiled", [False, True])
def test_only_dropout_on_tokens_differs_among_ranks(ranks, compiled, device):
    masks, others = zip(*ranks(2, device).run(block_steps, compiled, device), strict=True)
    assert_independent(*masks)
    torch.testing.assert_close(*others, rtol=0, atol=0)
