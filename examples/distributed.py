"""Sparse backward passes under DistributedDataParallel, on a CPU:

    torchrun --nproc-per-node=2 --master-addr=127.0.0.1 examples/distributed.py

Each process masks its own samples' gradients, and the weights' gradients are then averaged as
usual. Y_max is not a buffer, so each process keeps its own unless `share_Y_max` is called.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import sparsegrad_lab as sg


def share_Y_max(model: torch.nn.Module) -> None:
    """Give every process the largest Y_max, as before saving a state dict that all will load."""
    layers = [layer for layer in model.modules() if hasattr(layer, "Y_max")]
    largest = torch.tensor([layer.Y_max for layer in layers])
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    for layer, value in zip(layers, largest.tolist(), strict=True):
        layer.Y_max = value


def main() -> None:
    dist.init_process_group("gloo")
    train, test = sg.load_dataset("fashion-mnist")
    torch.manual_seed(0)
    model = sg.sparsify(sg.models.mlp(), sg.TinyProp(0.1, 0.8, 0.9))
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for images, labels in DataLoader(train, 32, sampler=DistributedSampler(train)):
        optimizer.zero_grad()
        F.cross_entropy(parallel(images), labels).backward()
        optimizer.step()

    own = model.fc1.Y_max
    share_Y_max(model)
    print(
        f"rank {dist.get_rank()}: accuracy {sg.evaluate(model, test).accuracy:.3f}, "
        f"own Y_max {own:.6f}, shared {model.fc1.Y_max:.6f}\n",
        end="",
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
