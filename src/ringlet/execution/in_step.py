"""Running a pass on several ranks so that, whatever fails, all of them can make the next call.

Note [A kernel fails on one rank]
Its peers would wait in the next collective, and then take data from the rank's next call. So the
rank goes on to the end of the pass with NaN for the kernel's results, and raises only there. On
CPUs, a peer that receives NaN asks why, and raises too. On an accelerator, asking would wait for
the device, so the peer keeps the NaN.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from ..parallel.agreement import Header
from ..parallel.mesh import Mesh
from .plan import Plan

T = TypeVar("T", bound=Any)


def in_step(plan: Plan, header: Header, run: Callable[..., T], *arguments: Any) -> T:
    """`run(plan, *arguments)`, which returns a sequence of tensors."""
    mesh, device = plan.mesh, plan.problem.device
    try:
        with mesh.operation(header, device):
            mesh.connect(device, overlaps_ulysses=len(plan.head_groups) > 1)
            results = run(plan, *arguments)
    finally:
        failure, mesh.failure = mesh.failure, None
    if failure:
        raise failure
    readable = [x for x in results if x is not None] if device.type == "cpu" else []
    if mesh.agreement and any(x.sum().isnan() for x in readable):
        mesh.agreement.raise_if_a_peer_failed()
    return results


def put_off(mesh: Mesh, error: Exception) -> None:
    """Keep a kernel's error for the end of the pass, if any peer is waiting."""
    if mesh.agreement is None:
        raise error
    if mesh.failure is None:
        mesh.failure = error
        mesh.agreement.report_failure(error)
