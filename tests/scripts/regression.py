import torch

torch.manual_seed(0)
x = torch.linspace(-1, 1, 200, device="cuda")
y = 3 * x + 0.5 + 0.1 * torch.randn_like(x)
weight, bias = torch.zeros(1, device="cuda", requires_grad=True), torch.zeros(1, requires_grad=True)

for step in range(30):
    loss = ((x * weight + bias.cuda() - y) ** 2).mean()
    loss.backward()
    with torch.no_grad():
        for parameter in (weight, bias):
            parameter -= 0.25 * parameter.grad
            parameter.grad.zero_()
    if step % 10 == 9:
        print(step, loss.item(), weight.item(), bias.item())
print(weight, weight.grad.device, bias.grad.device)
