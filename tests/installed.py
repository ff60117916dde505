"""What .ci/installs runs in an environment that has samebits and its core dependencies alone."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import samebits as sb

ROOT, PACKAGE = Path(__file__).parents[1], Path(sb.__file__).parent


def command(line, status=0):
    done = subprocess.run([Path(sys.executable).with_name("samebits"), *line.split()], capture_output=True, text=True)
    assert done.returncode == status, f"{line}: {done.stdout}{done.stderr}"
    return done.stderr if status else done.stdout


def refusal(call):
    try:
        call()
    except sb.SamebitsError as error:
        return str(error)
    raise AssertionError("it worked without its extra")


assert PACKAGE.is_relative_to(sys.prefix)
source = ROOT / "src" / "samebits"
wanted = [x.relative_to(source) for x in source.rglob("*") if x.is_file() and "__pycache__" not in x.parts]
assert [x for x in wanted if not (PACKAGE / x).exists()] == []

a, b = np.ones((1, 7), np.float16), np.float16([[2, 2**-23, 2**-23] + [2**-24] * 4]).T
np.save("a.npy", a)
np.save("b.npy", b)
Path("a.mat").write_bytes(b"MATLAB 5.0 MAT-file")
d = sb.matmul(a, b, gpu="h100", out_dtype="fp32")
assert d.item() == 2 + 2**-21
assert sb.explain(a, b, d).verdict == "reproduced"
assert sb.plan_for("linear", 7, 769, 3072, "bf16", gpu="h100").evidence == "predicted"
sb.testing.assert_bits_equal(sb.kernels.gemm(a, b, out_dtype="fp32", gpu="h100"), d)
assert sb.kernels.attention(*[np.ones((1, 1, 3, 64), np.float16)] * 3, gpu="h100").min() == 1
assert "2.0000005" in command("matmul a.npy b.npy --gpu h100 --out-dtype fp32")
command("shrink a.npy b.npy --gpu a100,h100 --out-dtype fp32 -o case.safetensors")
assert "same: every bit" in command("replay case.safetensors")
assert "verified" in command("probe --simulate v100 --dtype fp16 --accumulator fp32 -o v100.toml")
assert "wgmma" in command("kernel source gemm --headers")
command("report v100.toml")
command("doctor")

for extra, message in [
    ("torch", refusal(lambda: sb.torch)),
    ("torch", command("bench", 2)),
    ("torch", command("plans capture 8x8x8 -o plans.json", 2)),
    ("cuda", refusal(lambda: sb.matmul(a, b, gpu="h100", engine="cuda"))),
    ("cuda", command("kernel compile gemm", 2)),
    ("cuda", command("probe --device cuda", 2)),
    ("hip", command("kernel compile gemm --target gfx942", 2)),
    ("metal", command("probe --device metal", 2)),
    ("triton", refusal(lambda: sb.testing.triton_interpreter("h100").__enter__())),
    ("dask", command("replay case.safetensors --dask nowhere", 2)),
    ("plot", command("study multiword --gpu h100 --plot errors.png", 2)),
    ("mat", command("matmul a.mat b.npy --gpu h100", 2)),
    ("study", command("study pipeline", 2)),
]:
    assert f'pip install ".[{extra}]"' in message, (extra, message)
