import pytest

import samebits as sb
from tests.recordings.runs import emulated, inputs, network


@pytest.fixture
def other(tmp_path, torch):
    return tmp_path / "other.safetensors"


def test_a_run_is_the_same_as_itself(run, made, other):
    emulated(other)
    assert (
        run(f"diff {made()} {other}")
        == "Weights: 4 the same.\nInputs: 1 the same.\n3 operators give the same bits. None diverges.\n"
    )


@pytest.mark.parametrize("order", [(1, 64), (64, 1)])
def test_two_batch_sizes_name_the_module_and_both_plans(run, made, order):
    paths = " ".join(str(made(batch=batch)) for batch in order)
    plans = [sb.plan_for("linear", 16 * batch, 96, 8192, "bf16", gpu="h100", bias=True) for batch in order]
    out = run(f"diff {paths}", 1)
    assert "First to diverge: call 1 (addmm) in 2" in out
    assert "the operands are the same, and the plans differ" in out
    assert "batch_invariant=True" in out
    assert [line.strip() for line in out.splitlines() if "plan:" in line] == [f"plan: {x} (predicted)" for x in plans]
    found = run(f"diff {paths} --json", 1)
    assert (found["weights"]["identical"], len(found["inputs"]["included"]), found["agreeing"]) == (4, 1, 2)
    assert [each["explanation"]["verdict"] for each in found["divergence"]["runs"]] == ["reproduced"] * 2


def test_a_prompt_is_found_anywhere_in_a_batch(made, other):
    emulated(other, x=inputs(64).roll(5, 0))
    assert sb.diff(made(), other).divergence.gap == sb.diff(made(), made(batch=64)).divergence.gap


def test_rows_that_a_batch_repeats_count_once(made, other):
    emulated(other, x=inputs(1).repeat(64, 1, 1))
    assert sb.diff(made(), other).divergence.gap == sb.diff(made(), made(batch=64)).divergence.gap
    assert sb.diff(made(), other).divergence.gap.compared == 16 * 96


def test_sums_over_the_batch_are_no_divergence(other, tmp_path, torch):
    for path, batch in ((other, 1), (first := tmp_path / "first.safetensors", 4)):
        model, x = network(), inputs(batch)
        with sb.torch.emulate("h100", batch_invariant=True), sb.record(path):
            model(x).sum().backward()
    found = sb.diff(first, other)
    assert (found.divergence, found.same, found.incomparable > 2) == (None, False, True)
    assert "not shown to be the same, since sum" in str(found)


def test_two_gpus(made):
    assert (
        sb.diff(made("a100"), made("mi300x")).divergence.cause
        == "the operands are the same, and the matrix units differ"
    )


def test_weights_and_inputs_come_first(made, other):
    model = network()
    model[2].bias.data[3] += 1
    emulated(other, model=model)
    found = sb.diff(made(), other)
    assert (found.weights.differing, found.inputs.same, found.divergence.module) == (("2.bias",), True, "2")
    assert "operands differ already (c)" in found.divergence.cause
    emulated(other, x=inputs(3)[1:])
    assert "Inputs: 1 different" in str(sb.diff(made(), other))


def test_another_operator_gets_a_cause_too(made, other, torch):
    model = network()
    model[1] = torch.nn.GELU("tanh")
    emulated(other, model=model)
    found = sb.diff(made(), other).divergence
    assert (found.title, found.cause) == ("gelu in 1", "the operands are the same, and approximate differs")
    assert (found.differing_rows, found.gap.compared, found.gap.differing > 0) == (16, 16 * 8192, True)
    model[1] = torch.nn.ReLU()
    emulated(other, model=model)
    assert sb.diff(made(), other).unpaired == (("gelu in 1",), ("relu in 1",))


def test_a_cpu_run_is_explained_without_a_plan(made, other):
    emulated(other, gpu=None)
    found = sb.diff(other, made("a100")).divergence
    assert (found.runs[0].plan, found.runs[0].explanation.verdict != "impossible", found.runs[1].plan_holds) == (
        None,
        True,
        True,
    )
    assert "the devices differ" in found.cause


def test_runs_with_nothing_in_common_are_an_error(made, other, torch):
    with sb.record(other):
        torch.ones(3).cos()
    with pytest.raises(sb.SamebitsError, match="no operator in common"):
        sb.diff(made(), other)


@pytest.fixture
def compared(torch, tmp_path):
    """Records a program with each of two arguments."""

    def compared(program, first, second, **filters):
        for name, given in (("a", first), ("b", second)):
            torch.manual_seed(0)
            with sb.torch.emulate("h100", batch_invariant=True), sb.record(tmp_path / f"{name}.safetensors", **filters):
                program(torch.nn.Linear(8, 8), torch.randn(8, 8), given)
        return sb.diff(tmp_path / "a.safetensors", tmp_path / "b.safetensors")

    return compared


def test_what_comes_before_the_first_module(compared):
    assert compared(lambda layer, x, s: (x * s @ x, layer(x)), 1, 2).divergence.title == "call 0 (mm)"
    found = compared(lambda layer, x, s: (x * s, layer(x)), 1, 2)
    assert (found.same, "before the first module, mul differs" in str(found)) == (True, True)


def test_operators_that_only_change_their_arguments(compared, torch):
    def step(layer, x, rate):
        layer(x).sum().backward()
        torch.optim.AdamW(layer.parameters(), rate, fused=True).step()

    assert compared(step, 0.1, 0.5).divergence.operator == "_fused_adamw_"
    assert (
        "batch_norm" in compared(lambda _, x, m: torch.nn.BatchNorm1d(8, momentum=m)(x), 0.1, 0.5).divergence.operator
    )


def test_no_sample_or_batch_excuses_another_operator(compared, torch, tmp_path):
    assert not compared(lambda layer, x, f: f(layer(x)), torch.relu, torch.tanh, lines=4).same
    assert not compared(lambda layer, x, f: f[0](layer(x[: f[1]])), (torch.relu, 1), (torch.tanh, 8)).same
    with pytest.raises(sb.SamebitsError, match="not in the results of any operator"):
        sb.shrink(tmp_path / "a.safetensors", tmp_path / "b.safetensors")


def test_inputs_that_cannot_be_compared_are_not_the_same(compared, torch, tmp_path):
    found = compared(lambda _, x, ids: torch.nn.Embedding(9, 8)(torch.tensor([ids])), [1, 2], [2, 2, 1])
    assert (found.same, bool(found), "pad both to one length" in str(found)) == (False, False, True)
    with pytest.raises(sb.SamebitsError, match="pad both to one length"):
        sb.shrink(tmp_path / "a.safetensors", tmp_path / "b.safetensors")


def test_a_repeated_prompt_must_give_repeated_results(compared):
    def program(layer, x, rows):
        return layer(x[:1].repeat(rows, 1)).cumsum(0)

    assert compared(program, 1, 8).divergence.differing_rows == 7


def test_a_mean_over_the_batch_does_not_make_its_gradients_diverge(compared):
    assert not compared(lambda layer, x, rows: layer(x[:rows]).square().mean().backward(), 2, 8).divergence
