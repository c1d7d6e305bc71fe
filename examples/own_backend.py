"""Register a kernel of your own. It gets masks and every parallel strategy from Ringlet.

torchrun --nproc-per-node 2 examples/own_backend.py
"""

import torch
import torch.distributed as dist

import ringlet


class Dense(ringlet.Backend):
    name = "dense"
    features = frozenset({"causal"})

    def forward(self, q, k, v, call):  # one block, as [batch, tokens, heads, size]
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k).float() * call.scale
        if call.causal:
            scores += torch.full_like(scores, -torch.inf).triu(1)
        out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3).to(v.dtype), v)
        return out, scores.logsumexp(3)


ringlet.register_backend(Dense())
dist.init_process_group("gloo")
config = ringlet.ContextParallelConfig(ring_degree=dist.get_world_size())
sharding = ringlet.Sharding(config, 301, order="zigzag")

torch.manual_seed(0)
whole = torch.randn(3, 1, 301, 4, 32)
shards = [sharding.split(x, dim=1) for x in whole]
out = ringlet.attention(*shards, causal=True, backend="dense", sharding=sharding)
torch.testing.assert_close(sharding.gather(out, dim=1), ringlet.attention(*whole, causal=True))
print(f"Rank {dist.get_rank()} has the answer of one device.")
dist.destroy_process_group()
