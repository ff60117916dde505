"""MATLAB's .mat files: SciPy reads them up to version 7, and h5py version 7.3."""

import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from samebits.errors import BadFile, SamebitsError, optional
from samebits.files.binary import check_memory, choose
from samebits.formats.arrays import Array

_NUMERIC = {"double", "single", "logical", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}


def read_mat(path: Path, name: str | None, start: bytes) -> Array:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)  # SciPy only warns of a variable that it cannot read
            return _read_hdf5(path, name) if start.startswith(b"MATLAB 7.3") else _read_classic(path, name)
    except (SamebitsError, MemoryError):
        raise
    except Exception as error:  # neither library has one type for a damaged file
        raise BadFile(f"it is truncated or damaged ({str(error)[:80]})") from None


def _read_classic(path: Path, name: str | None) -> Array:
    io = optional("scipy.io", "mat")
    with path.open("rb") as stream:
        variables = {each: (shape, kind) for each, shape, kind in io.whosmat(stream) if not each.startswith("__")}
        name = choose(name, variables, path)
        shape, kind = variables[name]
        _check(name, shape, "double" if kind == "sparse" else kind)
        value = io.loadmat(stream, variable_names=[name], spmatrix=False)[name]
    if np.iscomplexobj(value):
        raise BadFile(f"{name} is complex")
    # MATLAB stores whole numbers of any class in the smallest type that holds them.
    return np.asarray(value.toarray() if hasattr(value, "toarray") else value, _dtype(kind))


def _read_hdf5(path: Path, name: str | None) -> Array:
    h5py = optional("h5py", "mat")
    with h5py.File(path, "r") as file:
        name = choose(name, [each for each in file if not each.startswith("#")], path)
        if not isinstance(file.get(name, getlink=True), h5py.HardLink):
            raise BadFile(f"{name} is a link, which is not followed")
        value = file[name]
        kind = bytes(value.attrs.get("MATLAB_class", b"double")).decode()
        if not isinstance(value, h5py.Dataset):
            raise BadFile(f"{name} is a struct, an object or sparse; save a full numeric matrix")
        if value.external or value.is_virtual:
            raise BadFile(f"{name} is kept in another file, which is not followed")
        _check(name, value.shape, kind)
        if value.dtype.names:
            raise BadFile(f"{name} is complex")
        if value.attrs.get("MATLAB_empty"):
            return np.zeros([int(extent) for extent in value[()].ravel()], _dtype(kind))
        return np.asarray(value[()], _dtype(kind)).T


def _check(name: str, shape: tuple[int, ...], kind: str) -> None:
    if kind not in _NUMERIC:
        raise BadFile(f"{name} is of MATLAB's class {kind[:40]}; save it as double or single")
    if len(shape) > 2:
        raise BadFile(
            f"{name} has {len(shape)} dimensions; MATLAB puts a batch last and NumPy first, so save one matrix"
        )
    check_memory(math.prod(map(int, shape)) * _dtype(kind).itemsize)


def _dtype(kind: str) -> np.dtype[Any]:
    return np.dtype({"logical": "bool", "sparse": "double"}.get(kind, kind))
