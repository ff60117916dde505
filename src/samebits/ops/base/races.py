"""What a report says of a kernel whose sums have no fixed order."""

_REMEDY = "for a run that repeats, use torch.use_deterministic_algorithms(True) both here and on the GPU"


def atomics(operator: str) -> str:
    return f"{operator} adds several values to one place by atomics, whose order varies; {_REMEDY}"
