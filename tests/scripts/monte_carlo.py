import sys

import torch

count = int(sys.argv[1]) if len(sys.argv) > 1 else 1_500_000
torch.cuda.manual_seed(7)
points = torch.rand(count, 2, device="cuda")
print("pi is about", 4 * (points.square().sum(1) < 1).float().mean().item())

steps = torch.empty(2000, 252, device="cuda").normal_(0.0002, 0.01)
prices = 100 * steps.cumsum(1).exp()
print("call option:", (prices[:, -1] - 105).clamp(min=0).mean().item(), prices.max(1).values.var().item())

dice = torch.randint(1, 7, (10_000,), device="cuda")
print(torch.bincount(dice).tolist(), torch.randperm(10, device="cuda"))
