import torch
import torch.nn.functional as F

torch.manual_seed(3)
a, b = torch.randn(256, 1024, device="cuda"), torch.randn(1024, 512, device="cuda")
print(torch.cuda.is_bf16_supported(), torch.is_autocast_enabled())
for dtype in (torch.float16, torch.bfloat16):
    with torch.autocast("cuda", dtype=dtype):
        c = a @ b
        d = F.log_softmax(F.layer_norm(c, [512]), -1)
        print(
            torch.is_autocast_enabled(), c.dtype, d.dtype, (a.cpu() @ b.cpu()).dtype, c.sum().item(), d[3, :3].tolist()
        )
        with torch.autocast("cuda", enabled=False):
            print((a @ b).dtype)
with torch.autocast("cpu"):
    print((a @ b).dtype, (a.cpu() @ b.cpu()).dtype)

torch.backends.cuda.matmul.allow_tf32 = True
square = torch.randn(1024, 1024, device="cuda")
fast = square @ square
torch.backends.cuda.matmul.allow_tf32 = False
print("tf32 error:", (fast - square @ square).abs().max().item())
