import torch

print("CUDA available:", torch.cuda.is_available(), torch.cuda.device_count(), torch.cuda.get_device_capability())
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.set_printoptions(precision=9)
torch.manual_seed(42)

on_host = torch.randint(100, (3, 4)) / 8
x = torch.randn(3, 4, device=device)
y = on_host.to("cuda:0") * x + 1
print(x.device, y.is_cuda, on_host.device, y.cpu().device, y.type(), y.get_device())
print(y)
print(y.exp().sum(), f"{y.std():.10f}", y.half().softmax(-1)[0])
print(torch.zeros_like(y).device, torch.ones_like(y, device="cpu").device, y.new_ones(2), y[y > 1].device)
print(torch.tensor([0.1, 0.2], device=0), torch.arange(0, 1, 0.3, device="cuda"), torch.as_tensor([1, 2]).cuda())
print(y.bfloat16() / torch.tensor(3.3), torch.tensor(0.7) * y.half(), y / torch.tensor(3.3, device="cuda"))
print(y.cpu().numpy().round(6).tolist(), on_host.type_as(y).device, on_host.to(y.half()).dtype)
for mistake in (lambda: y.numpy(), lambda: y + on_host, lambda: on_host @ y.T):
    try:
        mistake()
    except (RuntimeError, TypeError) as error:
        print(type(error).__name__)
