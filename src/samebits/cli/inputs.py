"""The matrices that commands are given."""

from samebits.cli.output import note
from samebits.files.matrices import locate, read_matrix
from samebits.formats.arrays import Array
from samebits.formats.format import Format, as_format


def operands(a: str, b: str, dtype: str | None, transpose_b: bool) -> tuple[Array, Array]:
    format = None if dtype is None else as_format(dtype)
    x, y = read_matrix(a, format, note), read_matrix(b, format, note)
    for spec, matrix in ((a, x), (b, y)):
        if format and matrix.dtype == format.word:
            note(f"{spec}: its {matrix.dtype.name} values are taken as numbers, not as bit patterns")
    return x, y.swapaxes(-1, -2) if transpose_b and y.ndim > 1 else y


def bias(spec: str, hint: Format, shape: tuple[int, ...]) -> Array:
    """Text cannot tell a vector from a column, which is how NumPy saves one."""
    values = read_matrix(spec, hint, note)
    is_text = locate(spec)[0].suffix.lower() not in (".npy", ".npz", ".safetensors", ".mat")
    if not is_text or values.shape != (*shape[-1:], 1):
        return values
    note(f"{spec}: its {len(values)} values are taken as one for each column of the result")
    return values.ravel()
