"""What a backend must provide to be run on one device and under every parallel strategy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Set

import torch
from torch import Tensor

from ..kernels.common.call import Call
from ..masks.band import Block
from .problem import Problem

# Each feature, and how a refusal names it.
FEATURES = {
    "causal": "causal=True",
    "window": "window",
    "key_mask": "key_mask",
    "mask": "mask",
    "mask_grad": "the gradient of mask",
    "block_mask": "block masks or sparsity",
    "mask_mod": "a BlockMask with partial blocks",
    "packed": 'packed sequences (layout="thd")',
    "softcap": "softcap",
    "dropout": "dropout_p",
    "deterministic": "deterministic=True",
    "backward": "gradients",
    "quantize": "quantize=True on one device",
}

REPORT = "please report it, with the output of `ringlet info`"  # when a kernel of ours is wrong

Gradients = tuple[Tensor, Tensor, Tensor]
Launcher = Callable[[Tensor, Tensor, Tensor, Call], tuple[Tensor, Tensor]]
HeadsFirstLauncher = Callable[[Tensor, Tensor, Tensor], Tensor]


class Backend(ABC):
    """One attention kernel. It keeps no state, and knows nothing of ranks or autograd.

    q, k and v are [batch, tokens, heads, size], with any strides, and never empty. k and v may have
    fewer heads than q. A call that needs a feature missing from `features` never arrives.
    """

    name: str
    features: Set[str] = frozenset()
    tested_on: str | None = None  # real hardware, for the table in the docs
    takes_tables = False  # it reads `call.packing` only as bounds: see Note [Block table]
    has_autograd = False  # `forward` is made of torch's ops, whose autograd is right for the output

    def why_unavailable(self) -> str | None:
        """Why this machine can't run the kernel at all, and how to get it."""
        return None

    def why_not(self, problem: Problem) -> str | None:
        """Why the kernel can't run this problem's device, dtype or sizes."""
        return None

    def why_it_fails(self, problem: Problem) -> str | None:
        """Like `why_not`, but asked last, so it may load the kernel or try it out."""
        return None

    def error_bound(self, problem: Problem) -> float:
        """If it is approximate, a bound on its relative error on normal noise. 0 means exact."""
        return 0.0

    def reads(self, dtype: torch.dtype, problem: Problem) -> bool:
        """Whether `forward` takes this 8-bit input as it is. If not, it is dequantized first.

        FP8 q, k and v come with `call.descales`. For int8 q and k, see Note [Int8 rows].
        """
        return False

    def accepts(self, block: Block) -> bool:
        """Whether one call can compute this partly hidden block. Others are cut up first."""
        square = len(block.queries) == len(block.keys)
        starts_on_diagonal = block.hi == block.keys.start - block.queries.start
        return square and starts_on_diagonal and not block.hides_earlier_keys

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        """New tensors: the output, and the natural LSE as fp32 [batch, heads, queries].

        A query whose keys are all hidden by a mask has output 0 and LSE -inf.
        """

    def launcher_of_plan(self) -> Launcher:
        """`forward`, for calls that differ only in addresses, strides and the number of keys.

        Each plan has its own, so it may keep what it has worked out from the first call.
        """
        return self.forward

    def heads_first_launcher(self, problem: Problem, call: Call) -> HeadsFirstLauncher | None:
        """The same for [batch, heads, tokens, size], if that is quicker: see Note [Heads first].

        It returns the output alone, in q's dtype and in `call.memory_order`.
        """
        return None

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call
    ) -> Gradients:
        """This block's share of dq, dk and dv, as new tensors.

        `out` and `lse` cover all keys, not this block's alone. The LSE of an empty row is +inf.
        """
        raise NotImplementedError(f"Backend {self.name!r} declares 'backward' but has none.")


class MergingBackend(Backend):
    """One of our own, whose epilogue merges its result with others, and obeys `memory_order`."""

    @abstractmethod
    def forward_with_sinks(
        self, q: Tensor, k: Tensor, v: Tensor, call: Call, sinks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`forward`, with one more logit in each row: fp32, to broadcast like the LSE."""

    @abstractmethod
    def forward_onto(
        self, q: Tensor, k: Tensor, v: Tensor, call: Call, out: Tensor, lse: Tensor
    ) -> None:
        """Merge this block into an fp32 output and LSE over other keys."""


def accepted_by(backend: Backend, problem: Problem) -> Callable[[Block], bool]:
    """`backend.accepts`, except that packed sequences outside a ring are never cut.

    A kernel aligns a packed sequence's band with the sequence's end, which a cut would move.
    """
    is_whole = "packed" in problem.features and problem.ring_degree == 1
    return (lambda block: True) if is_whole else backend.accepts


def window_of(q: Tensor, k: Tensor, call: Call) -> tuple[int | None, int | None]:
    """The call's band as FlashAttention states it: (left, right) of the bottom-right diagonal."""
    diagonal = k.shape[1] - q.shape[1]
    left = None if call.lo is None else diagonal - call.lo
    return left, None if call.hi is None else call.hi - diagonal


def why_no_nvidia_gpu() -> str | None:
    if torch.version.cuda is None:
        return "it needs an NVIDIA GPU and a CUDA build of torch (see pytorch.org/get-started)"
    return None if torch.cuda.is_available() else "it needs an NVIDIA GPU, and torch finds none"


def why_no_gpu() -> str | None:
    if torch.cuda.is_available():
        return None
    return "it needs an NVIDIA or AMD GPU, and torch's build for it (see pytorch.org/get-started)"


def is_rocm() -> bool:
    """AMD's GPUs are "cuda" devices too, and an MI200's compute capability is an H100's."""
    return torch.version.hip is not None


def why_not_gpu(
    problem: Problem, dtypes: tuple[torch.dtype, ...], oldest: tuple[int, int] = (8, 0)
) -> str | None:
    """The limits that all GPU kernels share. Most need Ampere."""
    if problem.device.type != "cuda":
        return f"it needs tensors on a GPU, and q is on {problem.device}"
    if (capability := torch.cuda.get_device_capability(problem.device)) < oldest:
        least = ".".join(map(str, oldest))
        return f"it needs compute capability {least} or more, and the GPU has {capability}"
    if problem.dtype not in dtypes:
        return f"it takes {' or '.join(map(str, dtypes))}, and q is {problem.dtype}"
    return None


def why_not_head_size(problem: Problem, largest: int) -> str | None:
    """The limits of a kernel with one head size for q, k and v."""
    if problem.head_size % 8 or problem.head_size > largest:
        return (
            f"it takes head sizes that are multiples of 8 up to {largest}, not {problem.head_size}"
        )
    return why_not_value_size(problem)


def why_not_value_size(problem: Problem) -> str | None:
    if problem.value_size == problem.head_size:
        return None
    return f"it needs v's head size ({problem.value_size}) to equal q's ({problem.head_size})"


def why_not_deterministic(problem: Problem) -> str | None:
    """The limit of a kernel whose backward sums with atomics."""
    if {"deterministic", "backward"} <= problem.features:
        return "it doesn't support deterministic=True with gradients"
    return None


def heads_first(*tensors: Tensor) -> list[Tensor]:
    """Swap tokens and heads, to or from the layout of PyTorch's kernels."""
    return [x.transpose(1, 2) for x in tensors]
