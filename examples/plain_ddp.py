"""A plain DDP script, moved to make_loader: `torchrun --nproc-per-node 2 examples/plain_ddp.py`.

Each comment has the line as it was. Now any number of processes take the same steps, and score each row once.
"""

import os

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from common.data import make_loader

on_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
if on_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpu else "gloo")

pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
train, test = (
    TensorDataset(pixels[rows].float() / 16, digits[rows]) for rows in (slice(1500), slice(1500, None))
)
torch.manual_seed(0)
network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)).to(device)
model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

# loader = DataLoader(train, batch_size=64 // dist.get_world_size(), sampler=DistributedSampler(train))
loader = make_loader(train, global_batch=64, seed=0)
for _ in range(4):
    # loader.sampler.set_epoch(epoch)
    for inputs, labels in loader:
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        optimizer.zero_grad()
        # loss.backward()
        (loss * loader.weight).backward()
        optimizer.step()

# loader = DataLoader(test, batch_size=64), on rank 0 alone
loader = make_loader(test, global_batch=64, train=False)
with torch.no_grad():
    logits = loader.gather([network(inputs.to(device)) for inputs, _ in loader])
if dist.get_rank() == 0:
    print(f"test loss {nn.functional.cross_entropy(logits, test.tensors[1]):.6f} on {len(logits)} rows")
dist.destroy_process_group()
