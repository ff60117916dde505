"""`reproduce` names the work of other threads, which it does not reach."""

import contextlib
import copy
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import samebits as sb

torch = pytest.importorskip("torch")

from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from samebits.torch import threads  # noqa: E402

X = torch.tensor([2.0**24, 1, 1, 1, -(2.0**24), 1, 1, 1])


class Tagged(torch.Tensor):
    pass


def in_a_thread(task):
    results = []
    thread = threading.Thread(target=lambda: results.append(task()), name="worker")
    thread.start()
    thread.join()
    (result,) = results
    return result


def is_watched():
    return torch._C._dispatch_tls_is_dispatch_key_included(threads._key().key)


def names_the_worker():
    return pytest.warns(sb.torch.NotEmulatedWarning, match="the work of the thread 'worker")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("task", [X.sum, lambda: X / 3, lambda: X @ X, lambda: X.long().sort()[1]])
def test_a_new_thread_is_named_and_gets_plain_results(task, mode):
    with names_the_worker(), sb.torch.reproduce("h100") as run:
        found = in_a_thread(mode()(task))
    assert torch.equal(found, task())
    assert "not emulated: the work of the thread 'worker'" in str(run)


def test_a_pool_that_was_running_already_is_named():
    with ThreadPoolExecutor(1, "worker") as pool:
        expected = pool.submit(torch.sum, X, dim=0).result()
        with names_the_worker(), sb.torch.reproduce("h100"):
            found = pool.submit(torch.sum, X, dim=0).result()
    assert found == expected


def test_a_thread_that_was_running_already_is_named_when_it_calls_a_module():
    requests = queue.Queue()
    thread = threading.Thread(target=lambda: torch.nn.GELU()(requests.get(timeout=60)), name="worker")
    thread.start()
    with names_the_worker(), sb.torch.reproduce("h100"):
        requests.put(X)
        thread.join()


def test_strict_raises_as_the_context_ends_and_lets_the_thread_finish():
    results = []
    with (
        pytest.raises(sb.SamebitsError, match="thread 'worker' cannot be reproduced"),
        sb.torch.reproduce("h100", strict=True),
    ):
        results.append(in_a_thread(X.sum))
    assert results == [X.sum()]


@pytest.mark.parametrize(
    "task",
    [
        lambda: None,
        lambda: X[2:].to(torch.bfloat16).contiguous().clone(),
        lambda: torch.stack([X, X]).tolist(),
        lambda: torch.arange(5) + 1,
        lambda: torch.nn.Linear(4, 4),
        lambda: (Tagged([1.0]), Tagged(3), X.as_subclass(Tagged), copy.deepcopy(torch.nn.Parameter(X))),
    ],
)
def test_a_thread_that_idles_loads_or_builds_raises_no_alarm(task):
    with sb.torch.reproduce("h100", strict=True) as run:
        in_a_thread(task)
    assert not run.skipped


def test_a_thread_with_its_own_context_is_reproduced_and_not_named():
    with sb.torch.reproduce("h100", strict=True):
        assert in_a_thread(sb.torch.reproduce("h100", strict=True)(lambda: torch.nn.Identity()(X).sum())).item() == 6


def test_a_watched_thread_may_have_a_dispatch_mode():
    def counted():
        with FlopCounterMode(display=False):
            return X.sum()

    with pytest.warns(sb.torch.NotEmulatedWarning, match="the work of the thread"), sb.torch.reproduce("h100"):
        found = in_a_thread(counted)
    assert found == X.sum()


def test_everything_is_undone():
    def patched():
        return threading.Thread.start, ThreadPoolExecutor.submit, torch.nn.Module._call_impl

    before = patched()
    with ThreadPoolExecutor(1) as pool:
        with contextlib.suppress(KeyError), sb.torch.reproduce("h100", strict=True):
            torch.nn.Identity()(X)
            assert (is_watched(), pool.submit(is_watched).result()) == (False, True)
            raise KeyError
        pool.submit(X.sum).result()
        assert (patched(), pool.submit(is_watched).result()) == (before, False)


def test_a_model_can_still_be_exported():
    model = torch.nn.Sequential(torch.nn.Linear(8, 2), torch.nn.GELU())
    with sb.torch.reproduce("h100"):
        assert torch.equal(torch.export.export(model, (X,), strict=True).module()(X), model(X))
