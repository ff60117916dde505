"""`sb.torch.invariant` on a GPU, against the CPU's prediction of it."""

import pytest

import samebits as sb

pytest.importorskip("transformers")

import torch

from tests.hardware.kernels import INSTRUCTIONS, fitting
from tests.hardware.test_live_kernels import check
from tests.helpers import seeded
from tests.kernels.invariant_calls import all_calls
from tests.torch.architectures import DECODERS, ENCODERS, build, tokens

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]


@pytest.mark.parametrize("instruction", INSTRUCTIONS)
@pytest.mark.parametrize("name", all_calls())
def test_the_kernels_give_the_interpreters_bits(name, instruction):
    call = all_calls(21)[name]
    check(call, instruction, fitting(call, instruction)[:3])


@pytest.mark.parametrize("name", [*DECODERS, *ENCODERS])
def test_every_invariance_holds_and_the_cpu_gives_the_same_logits(name):
    model, x = build(name, max_position_embeddings=4400), tokens(2, 133)
    with sb.torch.invariant("h100"), torch.no_grad():
        predicted = model(x)[0]
    with sb.torch.invariant(), torch.no_grad():
        sb.testing.assert_bits_equal(model.cuda()(x.cuda())[0], predicted)
        for length in (66, 130, 4098):
            found = sb.torch.check_invariance(model, tokens(3, length, "cuda"))
            assert found, found


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral", "qwen3_moe"])
def test_a_cuda_graph_decodes_with_the_prefills_bits(name):
    from transformers import StaticCache

    model, x, graph = build(name).cuda(), tokens(2, 140, "cuda"), torch.cuda.CUDAGraph()
    cache, token = StaticCache(model.config, 200), x[:, 120:121].clone()
    with sb.torch.invariant(), torch.no_grad():
        whole = model(x).logits
        model(x[:, :120], past_key_values=cache)
        model(token, past_key_values=cache)
        with torch.cuda.graph(graph):
            logits = model(token, past_key_values=cache).logits
    for position in range(121, 140):
        token.copy_(x[:, position : position + 1])
        graph.replay()
        sb.testing.assert_bits_equal(logits[:, 0], whole[:, position])


def test_a_repeated_call_reads_its_own_operands_and_keeps_its_gradient():
    layer = torch.nn.Linear(256, 128).to("cuda", torch.bfloat16)
    room = torch.randn(4, 3 * 256 + 8, device="cuda").bfloat16()
    inputs = [room[row, start : start + 768].view(1, 3, 256) for start in (0, 1, 8) for row in range(4)]
    expected = [sb.kernels.gemm(x, layer.weight.detach().T, bias=layer.bias.detach()) for x in inputs]
    with sb.torch.invariant() as run:
        for x, wanted in zip(inputs, expected, strict=True):
            with torch.no_grad():
                sb.testing.assert_bits_equal(layer(x), wanted)
            assert layer(x).requires_grad
            with torch.no_grad(), torch.autocast("cuda", torch.float16):
                assert layer(x).dtype == torch.float16
    assert run.operators == {"linear": 3 * len(inputs)}


@pytest.mark.parametrize(
    ("name", "dtype"), [("llama", "bfloat16"), ("mistral", "float16"), ("gemma2", "bfloat16"), ("mixtral", "float16")]
)
def test_random_padded_batches_give_the_cpus_logits_across_a_group(name, dtype):
    model, rng = build(name, getattr(torch, dtype), max_position_embeddings=4400), seeded("batches", name)
    sequence = tokens(1, 4230)
    with sb.torch.invariant("h100"), torch.no_grad():
        predicted = model(sequence).logits[0]
    model.cuda()
    for length in (1, 63, 64, 65, 127, 128, 129, 4095, 4096, 4097, 4230):
        rows, before, after = rng.integers([1, 0, 0], [6, 150, 20]).tolist()
        batch, row = tokens(rows, before + length + after, "cuda"), int(rng.integers(rows))
        mask, own = torch.ones_like(batch), slice(before, before + length)
        mask[row], batch[row, own] = 0, sequence[0, :length]
        mask[row, own] = 1
        with sb.torch.invariant(), torch.no_grad():
            sb.testing.assert_bits_equal(model(batch, attention_mask=mask).logits[row, own], predicted[:length])


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_moe", "mixtral"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_the_logits_that_a_trainer_computes(name, cache):
    model, x = build(name, device="cuda"), tokens(3, 120, "cuda")
    mask = (torch.arange(140, device="cuda") >= torch.tensor([[0], [9], [77]], device="cuda")).long()
    options = {"min_new_tokens": 20, "max_new_tokens": 20, "output_logits": True, "return_dict_in_generate": True}
    with sb.torch.invariant():
        made = model.generate(x, attention_mask=mask[:, :120], cache_implementation=cache, **options)
        trained = model(made.sequences, attention_mask=mask).logits[:, 119:-1].float()
        trained.square().mean().backward()
    sb.testing.assert_bits_equal(torch.stack(made.logits, 1), trained.detach())
    assert model.lm_head.weight.grad.isfinite().all()


@pytest.mark.parametrize("samples", [False, True])
def test_a_cpu_verifies_a_transcript_from_the_gpu(samples):
    model = build("llama", device="cuda")
    with sb.torch.invariant():
        made = sb.transcribe(model, tokens(3, 120, "cuda"), min_new_tokens=20, max_new_tokens=20, do_sample=samples)
    found = sb.verify(made[1], model=model.cpu())
    assert (made[1].invariant, bool(found)) == (1, True), found


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_the_cpu_predicts_a_float32_model_under_autocast(name):
    model, x = build(name, torch.float32), tokens(2, 70)
    with sb.torch.invariant("h100"), torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        predicted = model(x).logits
    model.cuda()
    with sb.torch.invariant(), torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        sb.testing.assert_bits_equal(model(x.cuda()).logits, predicted)


def test_a_checkpoint_is_recomputed_with_the_same_experts():
    """Autograd recomputes it in a thread of its own, and raises if an expert gets another number of tokens."""
    model, x = build("olmoe", device="cuda", attn_implementation="eager").train(), tokens(4, 100, "cuda")
    model.gradient_checkpointing_enable()
    with sb.torch.invariant() as run:
        loss = model(x, labels=x, use_cache=False).loss
        loss.backward()
    assert run.operators["scaled_dot_product_attention"] == 2 * model.config.num_hidden_layers
