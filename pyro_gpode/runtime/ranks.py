"""Several processes under torchrun, each with a share of every batch."""

import os

import torch
from torch import distributed


def ranks() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def join(device: str) -> str:
    """Join the other processes, if torchrun started any, and return this one's own device."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "RANK" not in os.environ:
        return device
    if device == "cuda" and torch.cuda.is_available():
        device = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        # The ranks also vote with tensors on the CPU.
        distributed.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl")
    return device


def leave() -> None:
    if ranks()[1] > 1:
        distributed.destroy_process_group()


def any_rank(flag: bool) -> bool:
    """Whether the flag is set in any process. All of them have to ask."""
    if ranks()[1] == 1:
        return flag
    vote = torch.tensor(int(flag))
    distributed.all_reduce(vote)
    return bool(vote)
