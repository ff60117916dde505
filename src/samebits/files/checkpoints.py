"""Find a model's safetensors files, on this machine or on the Hugging Face hub."""

import json
import re
from pathlib import Path

import numpy as np

from samebits.base.errors import BadFile, BadValue, optional
from samebits.files import binary
from samebits.formats.arrays import Array

_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+")


def folder_of(name: str, revision: str = "") -> Path:
    """Return a model's folder. If it is not on this machine, download its configuration and safetensors."""
    if Path(name).is_dir():
        return Path(name)
    hub = optional("huggingface_hub", "models")
    patterns = ["config.json", "model*.safetensors", "model.safetensors.index.json"]
    return Path(hub.snapshot_download(name, revision=revision or None, allow_patterns=patterns))


def files_in(folder: Path) -> list[Path]:
    """Return the files that transformers would load from a model's folder."""
    if (single := folder / "model.safetensors").exists():
        return [single]
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        raise BadValue("it has no model.safetensors, and no other format is read")
    files = [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    if any(file.suffix != ".safetensors" for file in files):
        raise BadValue("its index names a file that is not safetensors")
    return files


def files_of(name: str) -> list[Path]:
    """Return one file, or all the safetensors files in a folder or in a model on the hub."""
    path = Path(name)
    if path.is_file():
        return [path]
    if not path.is_dir() and (path.suffix == ".safetensors" or path.parent.is_dir() or not _HUB_NAME.fullmatch(name)):
        raise BadFile("there is no such file or folder")
    try:
        files = sorted(folder_of(name).glob("*.safetensors"))
    except Exception as error:  # the hub's client raises errors of its own, and of its HTTP library's
        raise BadFile(str(error).partition("\n")[0]) from None
    if not files:
        raise BadFile("it has no .safetensors file, and no other format is read")
    return files


def mapped(path: Path) -> dict[str, Array]:
    """Return a safetensors file's arrays, which are read only as they are used. Packed ones are left out."""
    with path.open("rb") as stream:
        if binary.kind_of(stream.read(32)) != "safetensors":
            raise BadFile("it is not a safetensors file")
        header, start = binary.safetensors_header(path, stream)
    header.pop("__metadata__", None)
    data, arrays = np.asarray(np.memmap(path, np.uint8, "r"))[start:], {}
    for name, entry in header.items():
        if not entry["dtype"].startswith(("F4", "F6", "C")):
            dtype = binary.safetensors_type(entry["dtype"])
            arrays[name] = data[slice(*entry["data_offsets"])].view(dtype).reshape(entry["shape"])
    return arrays
