"""What the adapters of all caches share."""

from typing import Any

import torch
from torch import Tensor

from ...parallel.mesh import Mesh
from .. import internals
from ..hook_adapter import HookAdapter
from ..plans.model_plan import RESULT, Address, modules_at

NO_CACHE = "Call the model's `disable_cache`"


class CacheAdapter(HookAdapter):
    def settings(self) -> dict[str, Any]:
        hook, options = self.hook, vars(getattr(self.hook, "config", self.hook))
        chosen = {name: x for name, x in options.items() if type(x) in (bool, int, float, tuple)}
        if isinstance(ratios := options.get("mag_ratios"), Tensor):
            chosen["mag_ratios"] = ratios.tolist()
        counters = [
            {name: x if type(x) in (bool, int) else x is not None for name, x in vars(x).items()}
            for x in internals.current_states(hook)
        ]
        name = type(hook).__name__
        return {f"the settings of {name}": chosen, f"the progress of {name}": counters}


class BlockCacheAdapter(CacheAdapter):
    """Of a cache that stands in for all blocks, from the first one's input to the last's output."""

    def why_not(self) -> str | None:
        model, plan, _ = self.host
        blocks = internals.cached_blocks(model)
        firsts = [next(iter(table)) for table in plan.split.values() if table]
        # What is split for every block comes to each of them whole, and not from the one before.
        tokens = [text for text in firsts if "*" not in text or Address.parse(text).name == RESULT]
        for text in (*tokens, *(text for table in plan.gather.values() for text in table)):
            address = Address.parse(text)
            outermost = blocks[-1:] if address.name == RESULT else blocks[:1]
            for path in modules_at(model, address.module):
                if path not in outermost and any(f"{path}.".startswith(f"{x}.") for x in blocks):
                    return f"spans blocks between which the plan splits or gathers. {NO_CACHE}"
        return None


def means_over_ranks(mesh: Mesh, *shards: Tensor) -> Tensor:
    """The mean of each whole tensor, in float64 on the CPU: see Note [One decision]."""
    wide = torch.promote_types(shards[0].dtype, torch.float32)
    sums = torch.stack([x.detach().sum(dtype=wide) for x in shards])
    # Counts go in two parts, each of which float32 holds exactly.
    counts = sums.new_tensor([divmod(x.numel(), 2**20) for x in shards])
    everyone = mesh.gather_all(torch.cat([sums[:, None], counts], 1)).cpu().double()
    total, high, low = everyone.sum(0).unbind(1)
    return total / (high * 2**20 + low)
