import torch
import torch.nn.functional as F
from torch import nn


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.first_norm, self.second_norm = heads, nn.RMSNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.SiLU(), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in self.qkv(self.first_norm(x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.second_norm(x))


torch.set_default_device("cuda")
torch.manual_seed(1337)
embedding, positions = nn.Embedding(512, 128), nn.Embedding(64, 128)
model = nn.Sequential(Block(128, 2), Block(128, 2), nn.Linear(128, 512, bias=False)).bfloat16()
tokens = torch.tensor([[1, 2, 3]])
with torch.no_grad():
    for _ in range(12):
        x = embedding(tokens) + positions(torch.arange(tokens.size(1), device=tokens.device))
        logits = model(x.bfloat16())[:, -1].float() / 0.8
        logits[logits < logits.topk(40).values[:, [-1]]] = -float("inf")
        tokens = torch.cat([tokens, torch.multinomial(F.softmax(logits, -1), 1)], 1)
print(tokens, logits.max().item())
