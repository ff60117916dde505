"""Try a program's calls on the live GPU, and add what they show to a capture."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from samebits.base.errors import BadValue
from samebits.base.schema import to_data
from samebits.capture.identify import Undetermined
from samebits.capture.layers import layer_ranges
from samebits.capture.live import CallRefused, Live
from samebits.formats.format import FP32
from samebits.ops.base.captured import Capture, Finding
from samebits.ops.base.live import LiveCall
from samebits.ops.base.operator import Operator, Target
from samebits.ops.matmul import Matmul
from samebits.plans.choosing import nearest_call
from samebits.plans.layers import RowRange, layer_of
from samebits.runtime import settings

_TRIED_OF_A_FORM = 3
_PROFILED_AT_ONCE = 256


def with_layers(capture: Capture, live: Live, operators: Iterable[Operator[Any]], rows: int) -> Capture:
    """Add the plans of the linear layers among these calls, under PyTorch's default settings."""
    products = (nearest_call(each.issued) for each in operators if isinstance(each, Matmul))
    linear = (call for call in products if call.batch == 1 and not call.transposed_a and FP32.holds(call.dtype))
    ranges: list[RowRange] = []
    with settings.applied(settings.DEFAULTS, "cuda"):
        for layer in dict.fromkeys(map(layer_of, linear)):
            try:
                ranges += layer_ranges(layer, rows, live, capture.gpu)
            except CallRefused:  # as when the most rows do not fit in memory; its own calls are still tried
                continue
    return dataclasses.replace(capture, layers=tuple(ranges))


def with_findings(capture: Capture, live: Live, operators: Iterable[Operator[Any]]) -> Capture:
    """Try the calls that the layers' plans do not settle. Where several have one form, a few stand for the rest."""
    target = Target(capture.gpu, capture=capture)
    alike: defaultdict[tuple[str, int], list[Operator[Any]]] = defaultdict(list)
    for operator in operators:
        if _needs_a_trial(operator, target):
            alike[operator.form(target), operator.trial_length].append(operator)
    tried = [LiveCall(each, live.device) for group in alike.values() for each in _spread(group)]
    findings: dict[tuple[str, int], Finding] = {}
    for finding in _findings(tried, target):
        if findings.setdefault((finding.form, finding.length), finding) != finding:
            remark = finding.remark or "calls of this form follow different recipes"
            findings[finding.form, finding.length] = Finding(finding.form, finding.length, remark=remark)
    return dataclasses.replace(capture, findings=tuple(findings.values()))


def _needs_a_trial(operator: Operator[Any], target: Target) -> bool:
    if not operator.suits_trials:
        return False
    try:
        chosen = operator.choose(target)
    except BadValue:
        return False
    return not (isinstance(operator, Matmul) and chosen.evidence == "recorded" and _is_in_layers(operator, target))


def _is_in_layers(product: Matmul, target: Target) -> bool:
    return bool(target.capture and target.capture.layer_plans.get(nearest_call(product.issued)))


def _spread(group: Sequence[Operator[Any]]) -> Sequence[Operator[Any]]:
    """Return a few calls from all over the group, or only one if the form names all their sizes."""
    if group[0].is_chosen_by_a_library:
        return group[:1]
    return group[:: -(-len(group) // _TRIED_OF_A_FORM)]


def _findings(tried: Sequence[LiveCall], target: Target) -> Iterator[Finding]:
    for first in range(0, len(tried), _PROFILED_AT_ONCE):
        group = tried[first : first + _PROFILED_AT_ONCE]
        for live, kernels in zip(group, group[0].profiled([each.issue_marked for each in group]), strict=True):
            operator, form = live.operator, live.operator.form(target)
            try:
                recipe = operator.identify(live, kernels, target)
            except Undetermined as reason:
                yield Finding(form, operator.trial_length, remark=str(reason))
            except BadValue:  # the trial's inputs do not suit the operator, so it shows nothing
                continue
            else:
                is_own = operator.is_chosen_by_a_library or recipe != operator.choose(target)
                yield Finding(form, operator.trial_length, to_data(recipe) if is_own else None)
