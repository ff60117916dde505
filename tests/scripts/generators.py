import torch

generator = torch.Generator(device="cuda").manual_seed(2024)
print(generator.device.type, generator.initial_seed(), isinstance(generator, torch.Generator))
state = generator.get_state()
first = torch.randn(5, generator=generator, device="cuda", dtype=torch.float16)
print(first.tolist(), generator.get_offset())
generator.set_state(state)
print(torch.equal(first, torch.randn(5, generator=generator, device="cuda", dtype=torch.float16)))

torch.manual_seed(1)
print(torch.randint(1000, (3,)), torch.randint(1000, (3,), device="cuda"), torch.randint(1000, (3,)))
with torch.random.fork_rng():
    print(torch.rand(2, device="cuda").tolist())
print(torch.rand(2, device="cuda").tolist(), torch.cuda.get_rng_state(), torch.cuda.initial_seed())

logits = torch.randn(4, 50, device="cuda")
print(torch.multinomial(logits.softmax(-1), 3), torch.distributions.Categorical(logits=logits).sample())
print(torch.distributions.Normal(logits[0, :3], 0.5).sample().tolist(), torch.bernoulli(logits[0, :8].sigmoid()))
