"""An embedding's gradient with no atomics.

The tokens are sorted by index, and cut into runs wherever the index changes and at every 64th place. Each run is summed
in float32, first to last, and then so are each index's runs. No index can keep one thread block busy for long.
"""

import math
from typing import Any

import torch

from samebits.kernels.gradients.rows import segment_sums
from samebits.torch.invariance.autograd import needs_gradient
from samebits.torch.invariance.run import Uncovered, launch

_RUN = 64
_COLUMNS = 32  # a token's features become a matrix of this width where they can, since tiles have many rows


def gradient(upstream: Any, indices: Any, words: int, padding: int, is_scaled: bool) -> Any:
    """Return what `embedding_dense_backward` does. The host reads no values."""
    if needs_gradient([upstream]):
        raise Uncovered("its own derivative is wanted")
    width, tokens = upstream.shape[-1], indices.numel()
    columns = _COLUMNS if width % _COLUMNS == 0 else width
    sorted_indices, order = indices.flatten().long().sort(stable=True)
    places = torch.arange(max(tokens, words) + tokens // _RUN + 2, device=indices.device)
    starts_a_run = (sorted_indices != sorted_indices.roll(1)) | (places[:tokens] % _RUN == 0)
    run_of, most_runs = starts_a_run.cumsum(0) - 1, min(tokens, words + math.ceil(tokens / _RUN))

    runs = upstream.new_empty((most_runs, width // columns, columns), dtype=torch.float32)
    run_bounds = torch.searchsorted(run_of, places[: most_runs + 1], out_int32=True)
    launch(segment_sums, upstream.reshape(tokens, -1, columns), order.int(), run_bounds, runs)

    word_bounds = torch.searchsorted(sorted_indices, places[: words + 1], out_int32=True)
    sums = upstream.new_empty((words, width), dtype=torch.float32 if is_scaled else upstream.dtype)
    first_runs = torch.searchsorted(run_bounds, word_bounds, out_int32=True)
    launch(segment_sums, runs, None, first_runs, sums.view(words, -1, columns))
    if is_scaled:
        sums = (sums / word_bounds.diff().clamp(min=1)[:, None]).to(upstream.dtype)
    if 0 <= padding < words:
        sums[padding].zero_()
    return sums
