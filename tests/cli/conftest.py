import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from samebits import cli
from tests.cli.test_commands import A, B


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.save("wide.npy", A.astype(np.float64))
    np.savez("layer.npz", weight=B.T, bias=B[0])
    np.savetxt("bias.txt", B[0].astype(np.float64))
    Path("cut.npy").write_bytes(Path("a.npy").read_bytes()[:-9])

    def run(line, status=0):
        assert cli.run(shlex.split(line)) == status
        out, run.err = capsys.readouterr()
        if "--json" not in line or status == 2:
            return out
        document = json.loads(out)
        assert list(document)[:2] == ["version", "kind"]
        return document

    return run
