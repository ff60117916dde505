"""Grow the tree for batched products: `python -m tools.plans.fit_batched survey.npz batched.npz`.

It needs scikit-learn, and no GPU.
"""

import ast
import collections
import json
import sys

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from samebits.plans import batched, table
from samebits.plans.kernels import GemmKernel, plan_of

HELD_OUT = 20_000


def read(path):
    """Return the distinct calls in a random order, the number of each one's kernel, and the kernels."""
    with np.load(path) as survey:
        keys, first = np.unique(survey["keys"].T, axis=0, return_index=True)
        pairs, labels = np.unique([survey["kind"][first], survey["slices"][first]], axis=1, return_inverse=True)
        kinds = [ast.literal_eval(name) for name in survey["kinds"]]
    kernels = [GemmKernel(*kinds[kind][:2], slices, *kinds[kind][2:4]) for kind, slices in pairs.T.tolist()]
    distinct = list(dict.fromkeys(kernels))
    order = np.random.default_rng(0).permutation(len(keys))
    return keys[order], np.array([distinct.index(each) for each in kernels])[labels.ravel()[order]], distinct


def main(survey, path):
    keys, labels, kernels = read(survey)
    fitted = DecisionTreeClassifier(criterion="entropy", random_state=0)
    tree = fitted.fit(batched.features(keys[HELD_OUT:]), labels[HELD_OUT:]).tree_
    leaves = fitted.classes_[tree.value[:, 0].argmax(1)]
    np.savez_compressed(
        path,
        kernels=np.frombuffer(json.dumps(kernels).encode(), np.uint8),
        feature=tree.feature.astype(np.int8),
        threshold=tree.threshold.astype(np.float32),
        right=np.where(tree.feature < 0, leaves, tree.children_right - np.arange(tree.node_count)).astype(np.int32),
    )

    grown, right = batched.KernelTree(path), collections.defaultdict(list)
    for call, label in zip(map(table.call_of, keys[:HELD_OUT]), labels, strict=False):
        for name in ("all", call.dtype.name, "one row" if call.m == 1 else "more rows"):
            right[name].append(plan_of(grown.get(call), call) == plan_of(kernels[label], call))
    print("held out, the same plan:", *(f"{name} {np.mean(x):.1%} of {len(x)};" for name, x in sorted(right.items())))


if __name__ == "__main__":
    main(*sys.argv[1:])
