"""Compare a transcript's tokens and log-probabilities with the logits that the model gives."""

import itertools
from typing import Any

import numpy as np
import torch
import transformers

from samebits.formats.arrays import Array
from samebits.ops.random.base import Launch, Stream
from samebits.ops.random.fills import exponential
from samebits.torch.generators import CudaGenerator
from samebits.verifying.result import Departure
from samebits.verifying.scaling import ScalingMode
from samebits.verifying.transcript import Transcript, spells

_MOST_LOGITS = 1 << 21  # in float32 at once
_FLOATS_IN_A_VECTOR = 4
_MARGIN = 1e-4  # far more than float32's rounding can move a probability or a running sum of them


class Judge:
    """Works under an open mode.

    Attributes:
        unsure_steps: The steps at which the GPU's own draw may depend on its timing.
    """

    def __init__(self, transcript: Transcript, mode: ScalingMode) -> None:
        self._transcript, self._decoding, self._mode = transcript, transcript.decoding, mode
        self.unsure_steps: set[int] = set()

    def departure(self, first: int, logits: Any) -> Departure | None:
        """Return the first departure among the steps from `first` on, given a row of logits for each."""
        rows = max(_MOST_LOGITS // logits.shape[1], 1)
        with self._mode.scaled(1, "judging"):
            for start in range(0, len(logits), rows):
                scores, logprobs = self._widened(first + start, logits[start : start + rows])
                for step, own_scores, own_logprobs in zip(itertools.count(first + start), scores, logprobs):
                    token, claimed = self._transcript.tokens[step], self._transcript.logprobs[step]
                    chosen, logprob = self.chosen(step, own_scores), float(own_logprobs[token])
                    if chosen != token or not spells(claimed, logprob):
                        return Departure(step, token, claimed, chosen, logprob)
        return None

    def logprob(self, step: int, logits: Any, token: int) -> float:
        with self._mode.scaled(1, "judging"):
            return float(self._widened(step, logits)[1][0, token])

    def _widened(self, first: int, logits: Any) -> tuple[Array, Array]:
        """Return the logits in float32, and their log-softmax. Each row is aligned as it was among all the steps."""
        skipped = first * logits.shape[1] % _FLOATS_IN_A_VECTOR
        scores = torch.empty(skipped + logits.numel(), dtype=torch.float32)[skipped:].view(logits.shape)
        scores.copy_(logits)
        return scores.numpy(), scores.log_softmax(-1).numpy()

    def chosen(self, step: int, logits: Array) -> int:
        """Return the token that `generate` chooses from a step's float32 logits."""
        scores = self._penalised(step, logits)
        if self._decoding.seed is None or not np.isfinite(scores.max()):
            return int(scores.argmax())
        launch = Launch.of(self._transcript.batch.size * len(scores), self._mode.target)
        stream = Stream(self._decoding.seed, self._decoding.offset + step * launch.offset_step)
        winner = self._clear_winner(scores, launch, stream)
        return self.drawn(step, scores, stream) if winner is None else winner

    def _penalised(self, step: int, logits: Array) -> Array:
        decoding, scores = self._decoding, logits
        if decoding.repetition_penalty != 1:
            seen = np.array(self._transcript.padded_prompt + self._transcript.tokens[:step])
            penalty, scores = np.float32(decoding.repetition_penalty), scores.copy()
            scores[seen] *= np.where(scores[seen] < 0, penalty, _reciprocal(decoding.repetition_penalty))
        if step < decoding.min_tokens:
            scores = scores.copy()
            scores[list(decoding.stop_tokens)] = -np.inf
        return scores

    def _clear_winner(self, scores: Array, launch: Launch, stream: Stream) -> int | None:
        """Return the drawn token if no rounding could change it. This is far cheaper than `drawn`."""
        decoding, row = self._decoding, self._transcript.batch.row
        scores = scores * _reciprocal(decoding.temperature)
        least = np.partition(scores, -decoding.top_k)[-decoding.top_k] if 0 < decoding.top_k < len(scores) else -np.inf
        tokens = np.flatnonzero(scores >= least)
        if decoding.top_p < 1:
            tokens = tokens[np.argsort(scores[tokens], kind="stable")]
        weights = np.exp(scores[tokens].astype(np.float64) - scores.max())
        words = launch.words_of(stream, row * len(scores) + tokens)
        ratios = weights / self._mode.target.within(exponential, words)

        is_kept, may_be_kept = (weights >= decoding.min_p * (1 + side) for side in (_MARGIN, -_MARGIN))
        if decoding.top_p < 1:
            excess = weights.cumsum() / weights.sum() - (1 - decoding.top_p)
            is_kept, may_be_kept = is_kept & (excess > _MARGIN), may_be_kept & (excess > -_MARGIN)
        best = int(np.where(may_be_kept, ratios, -1).argmax())
        rivals = np.count_nonzero(may_be_kept & (ratios >= ratios[best] * (1 - _MARGIN)))
        return int(tokens[best]) if is_kept[best] and rivals == 1 else None

    def drawn(self, step: int, scores: Array, stream: Stream) -> int:
        """Return the drawn token, by transformers' own steps on a batch of the real size."""
        decoding, batch = self._decoding, self._transcript.batch
        warpers: list[Any] = [transformers.TemperatureLogitsWarper(decoding.temperature)]
        if decoding.top_k:
            warpers.append(transformers.TopKLogitsWarper(decoding.top_k))
        if decoding.top_p < 1:
            warpers.append(transformers.TopPLogitsWarper(decoding.top_p))
        if decoding.min_p:
            warpers.append(transformers.MinPLogitsWarper(decoding.min_p))
        doubts = self._mode.target.doubts
        before, rows = doubts.copy(), torch.from_numpy(scores).repeat(batch.size, 1)
        for warper in warpers:
            rows = warper(None, rows)
        generator = CudaGenerator().manual_seed(stream.seed).set_offset(stream.offset)
        token = int(torch.multinomial(rows.softmax(-1), 1, generator=generator)[batch.row])
        if doubts != before:
            self.unsure_steps.add(step)
            doubts -= doubts - before
        return token


def _reciprocal(x: float) -> np.float32:
    """CUDA divides by a Python number by multiplying with this, which is taken in float64 and then rounded."""
    return np.float32(1 / x)
