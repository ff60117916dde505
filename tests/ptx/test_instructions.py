"""Single instructions on random bits and on every pair of special values, against what an H100 gave."""

import functools
import json
import os
import re
import struct
from pathlib import Path

import numpy as np
import pytest

import samebits as sb
from samebits.ptx import parsing, running
from samebits.ptx.memory import GlobalMemory
from samebits.runtime import cuda, nvrtc
from tests.helpers import short_hash

RECORDED = json.loads((Path(__file__).parents[1] / "hardware/data/h100-ptx.json").read_text())["hashes"]
COUNT = 1 << 22 if os.environ.get("SAMEBITS_WHOLE") else 8192
OPERANDS = """.reg .b32 a, b, c, e; .reg .b16 h, g, k; .reg .b64 w, v; mov.b32 a, {0}; mov.b32 b, {1};
    mov.b32 {{g, h}}, a; xor.b32 e, a, b; mov.b64 w, {{b, a}};"""
KERNEL = """.visible .entry k(.param .u64 of_x, .param .u64 of_y, .param .u64 of_out) {{
    .reg .b32 i, j, x, y; .reg .b64 p, q; .reg .pred holds;
    mov.u32 i, %tid.x; mov.u32 j, %ctaid.x; mad.lo.s32 i, j, 256, i; mul.wide.u32 q, i, 4;
    ld.param.u64 p, [of_x]; add.s64 p, p, q; ld.global.b32 x, [p];
    ld.param.u64 p, [of_y]; add.s64 p, p, q; ld.global.b32 y, [p];
    {0} {1};
    ld.param.u64 p, [of_out]; add.s64 p, p, q; st.global.b32 [p], c; ret;
}}"""


@functools.cache
def operands():
    x, y = np.random.default_rng(5).integers(0, 1 << 32, (2, 1 << 22), np.uint32)
    sizes = "0 1 7fffff 800000 3f800000 7e800000 7e800001 7f7fffff 7f800000 7fc00001 7f800001 3f000000".split()  # noqa: SIM905
    special = np.array([int(size, 16) | sign for sign in (0, 1 << 31) for size in sizes], np.uint32)
    x[:576], y[:576] = special.repeat(24), np.tile(special, 24)
    return x, y


def run(text, count=1024):
    """Run some PTX that makes c of a and b. h and g are a's halves, w is both, and e is a ^ b."""
    arrays = *operands(), np.zeros(count, np.uint32)
    kernel = parsing.parsed(KERNEL.format(OPERANDS.format("x", "y"), text), "k")
    memory = GlobalMemory(range(x.ctypes.data, x.ctypes.data + x.nbytes) for x in arrays)
    running.run(kernel, (count // 256, 1, 1), 256, 0, [struct.pack("Q", x.ctypes.data) for x in arrays], memory, ())
    return arrays[2]


@pytest.mark.parametrize("text", RECORDED)
def test_an_instruction_gives_what_an_h100_gave(text):
    count = 8192 if re.search(r"(add|mul)\.rn\.f64", text) else COUNT  # the rest has pairs of NaNs, which are refused
    assert short_hash(run(text, count)) == RECORDED[text][str(count)]


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_the_live_gpu_gives_the_recording():
    for text, hashes in RECORDED.items():
        body = " ".join(f"{{ {OPERANDS.format('%1', '%2')} {text}; mov.b32 %0, c; }}".split())
        source = f"""struct Arrays {{ unsigned *x, *y, *out; }};
            extern "C" __global__ void k(Arrays p) {{ int i = blockIdx.x * 256 + threadIdx.x;
            asm("{body}" : "=r"(p.out[i]) : "r"(p.x[i]), "r"(p.y[i])); }}"""
        out = np.zeros(1 << 22, np.uint32)
        with cuda.queue() as queue:
            addresses = [queue.send(x) for x in (*operands(), out)]
            queue.start(nvrtc.cubin(source, {}, "sm_90"), "k", len(out) // 256, 256, addresses)
            queue.download(out.ctypes.data, addresses[2], out.nbytes)
        assert short_hash(out) == hashes[str(len(out))], text


def signed(x):
    return x - (x >> 31 << 32)


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("mul.hi.s32 c, a, b", lambda a, b: signed(a) * signed(b) >> 32),
        ("mul.hi.u64 v, w, w; mov.b64 {c, e}, v", lambda a, b: (a << 32 | b) ** 2 >> 64),
        ("add.cc.u32 e, a, b; addc.u32 c, 0, 0", lambda a, b: a + b >> 32),
        ("or.b32 b, b, 1; div.s32 c, a, b", lambda a, b: int(signed(a) / signed(b | 1))),
        ("and.b32 b, b, 63; shr.s32 c, a, b", lambda a, b: signed(a) >> (b & 63)),
        ("and.b32 b, b, 63; shl.b32 c, a, b", lambda a, b: a << (b & 63)),
        ("shf.r.wrap.b32 c, a, b, e", lambda a, b: (b << 32 | a) >> ((a ^ b) & 31)),
        ("bfe.s32 c, a, 28, 8", lambda a, b: signed(a) >> 28),
        ("bfi.b32 c, a, b, 8, 4", lambda a, b: b & ~0xF00 | (a & 15) << 8),
        ("clz.b32 c, a", lambda a, b: 32 - a.bit_length()),
        ("brev.b32 c, a", lambda a, b: int(f"{a:032b}"[::-1], 2)),
        ("prmt.b32 c, a, b, 0xb450", lambda a, b: a & 255 | b & 0xFF00 | (b & 255) << 16 | -(a >> 31) << 24),
        ("cvt.s32.s8 c, a", lambda a, b: signed(a % 256 << 24) >> 24),
    ],
)
def test_integer_instructions_follow_the_manual(text, rule):
    assert run(text).tolist() == [
        rule(int(a), int(b)) % (1 << 32) for a, b in zip(*(x[:1024] for x in operands()), strict=True)
    ]


def test_threads_that_part_ways_meet_again_at_a_shuffle():
    text = """mov.b32 c, 0; and.b32 j, i, 7; setp.ne.u32 holds, j, 0; @holds bra cold;
        back: shfl.sync.bfly.b32 c, c, 1, 31, -1; bra done;
        cold: add.u32 c, c, i; sub.u32 j, j, 1; setp.ne.u32 holds, j, 0; @holds bra cold; bra back;
        done: mov.b32 c, c"""
    assert run(text).tolist() == [(i ^ 1) * ((i ^ 1) % 8) for i in range(1024)]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tanh.approx.f32 c, a", "tanh.approx.f32: this instruction is not modelled"),
        ("div.rz.f32 c, a, b", "this rounding is not modelled"),
        ("add.f64 v, 0d7ff8000000000001, 0d7ff8000000000002", "two different NaNs"),
        ("mul.rn.ftz.f32 c, 0f00800000, 0f3f7fffff", "just below the smallest normal number"),
        ("mov.u32 c, %clock", "it reads %clock"),
        ("ld.global.b32 c, [p+2]", "not aligned"),
        ("ld.global.b32 c, [q]", "outside every tensor"),
        ("st.shared.b32 [i], a", "not aligned"),
        ("st.shared.b32 [q], a", "outside shared"),
        ("bar.sync 1, 128", "warp specialisation"),
        ("setp.lt.u32 holds, i, 7; @holds bra other; bar.sync 0; other: bar.sync 0", "wait for each other"),
    ],
)
def test_what_cannot_be_run_is_named(text, words):
    with pytest.raises(sb.SamebitsError, match=words):
        run(text)
