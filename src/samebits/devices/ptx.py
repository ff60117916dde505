"""Write the CUDA source for one form of `mma.sync`, `wmma`, `wgmma` or `fma`. It needs no headers."""

from samebits.devices.forms import Form
from samebits.devices.kernels import SOURCES, kernel_text, registers
from samebits.formats.format import FP16, FP64, Format


def source(form: Form) -> str:
    a, b, d = (_operands(form, x, "+" if x == "d" else "") for x in "abd")
    support = SOURCES["in_registers"]
    if form.is_wgmma:
        support = SOURCES["cuda"]["in_shared_memory"].format(words=registers(form, "b"), sums=", ".join(d))
        b = ['"l"(descriptor())']
    of_d, of_a, of_places, of_b = _numbered(len(d), len(a) - form.is_sparse, form.is_sparse, len(b))
    issue = (
        "DEVICE void issue(const Word (&a)[A], const Word (&b)[B], Word (&d)[D]) {\n"
        f'  asm volatile("{_instruction(form, of_a, of_places[1:-1], of_b, of_d)};"\n'
        f"    : {', '.join(d)}\n    : {', '.join(a + b)});\n}}\n"
    )
    return kernel_text(form, support + issue) + (_loads(form) if form.instruction == "wmma" else "")


def _instruction(form: Form, a: str, places: str, b: str, d: str) -> str:
    ta, tb, td = map(_type, form.formats)
    # wgmma scales D, A and B by 1; only 16-bit formats can say that B is not transposed.
    flags = "1, 1, 1, 0" if form.formats.a.word.itemsize == 2 else "1, 1, 1"
    match form.instruction:
        case "mma":
            variant = f".{form.variant}" if form.variant else ""
            return f"mma.sync.aligned.{form.shape}.row.col{variant}.{td}.{ta}.{tb}.{td} {d}, {a}, {b}, {d}"
        case "mma.sp":
            name = f"mma.sp::ordered_metadata.sync.aligned.{form.shape}.row.col"
            return f"{name}.{td}.{ta}.{tb}.{td} {d}, {a}, {b}, {d}, {places}, 0"
        case "wgmma.sp":
            return (
                f"wgmma.mma_async.sp.sync.aligned.{form.shape}.{td}.{ta}.{tb} {d}, {a}, {b[1:-1]}, {places}, 0, {flags}"
            )
        case "wmma":
            types = f"{td}.{td}" if form.formats.a == FP16 else f"{td}.{ta}.{tb}.{td}"
            return f"wmma.mma.sync.aligned.row.row.{form.shape}.{types} {d}, {a}, {b}, {d}"
        case "wgmma":
            return f"wgmma.mma_async.sync.aligned.{form.shape}.{td}.{ta}.{tb} {d}, {a}, {b[1:-1]}, {flags}"
        case _:
            return f"fma.rn.{td} {d[1:-1]}, {a[1:-1]}, {b[1:-1]}, {d[1:-1]}"


def _loads(form: Form) -> str:
    """Write a kernel for each `wmma` operand, which loads it from a row-major matrix and stores its registers."""
    kernels = []
    for x, name, format in zip("abd", "abc", form.formats, strict=True):
        outputs = _operands(form, x, "=")
        load = f"wmma.load.{name}.sync.aligned.row.{form.shape}.{_type(format)} {_numbered(len(outputs))[0]}"
        kernels.append(
            f"KERNEL void load_{x}(Arguments x) {{\n  Word {x}[{x.upper()}];\n"
            f'  asm volatile("{load}, [%{len(outputs)}];" : {", ".join(outputs)} : "l"(x.a) : "memory");\n'
            f"  for (int i = 0; i < {x.upper()}; ++i) x.d[THREAD * {x.upper()} + i] = {x}[i];\n}}\n"
        )
    return "\n".join(kernels)


def _operands(form: Form, operand: str, use: str) -> list[str]:
    """Write an operand's registers as inline assembly's constraints. `use` is `+`, `=` or empty."""
    return [f'"{use}{"l" if form.formats.a == FP64 else "r"}"({operand}[{i}])' for i in range(registers(form, operand))]


def _numbered(*counts: int) -> list[str]:
    """Write consecutive lists of placeholders with these lengths, such as `{%0, %1}` and `{%2}`."""
    numbers = iter(range(sum(counts)))
    return ["{" + ", ".join(f"%{next(numbers)}" for _ in range(count)) + "}" for count in counts]


def _type(format: Format) -> str:
    return format.name.replace("fp", "f")
