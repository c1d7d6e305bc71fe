"""The devices that ranks run on."""

import os

import torch
import torch.distributed as dist


def device_type() -> str:
    """The machine's accelerator, if ranks can exchange its tensors directly; otherwise the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    transports = dist.Backend.default_device_backend_map
    return (
        accelerator.type
        if accelerator and transports.get(accelerator.type, "gloo") != "gloo"
        else "cpu"
    )


def accelerators() -> int:
    return 0 if device_type() == "cpu" else torch.accelerator.device_count()


def take_device() -> torch.device:
    """This rank's device, made current."""
    if not (count := accelerators()):
        return torch.device("cpu")
    if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > count:
        # NCCL refuses two ranks on one GPU of one host, so each poses as a host of its own.
        os.environ.update(NCCL_HOSTID=f"ringlet-{os.environ['RANK']}", NCCL_IB_DISABLE="1")
        if os.environ["RANK"] == "0":
            print(f"Ranks share {count} device(s): the result is right, but no faster.", flush=True)
    index = int(os.environ.get("LOCAL_RANK", "0")) % count
    torch.accelerator.set_device_index(index)
    return torch.device(device_type(), index)


def current_device() -> torch.device:
    if not accelerators():
        return torch.device("cpu")
    return torch.device(device_type(), torch.accelerator.current_device_index())


def join_ranks(device: torch.device) -> None:
    # If NCCL registers a CUDA graph's buffers, it can hang on torch's expandable segments.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    accelerator = None if device.type == "cpu" else device
    dist.init_process_group(dist.get_default_backend_for_device(device), device_id=accelerator)
