"""Files of unsharded weights, as Hugging Face and `torch.save` write them."""

import json
from pathlib import Path
from typing import Any

import torch

# What `save_pretrained` calls its file, or the index of its several files.
_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def read(path: Path) -> Any:
    """The state dict in a file, or in a model's folder.

    Files are mapped into memory, so a rank reads only the parts that it uses.
    """
    if path.is_dir():
        path = next((path / name for name in _NAMES if (path / name).exists()), path)
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no checkpoint at {path}: nothing was saved there, or no save has finished. "
            "Pass a folder that save has written, or a file of weights."
        )
    if not path.name.endswith(".index.json"):
        return _read_file(path)
    state = {}
    for name in sorted(set(json.loads(path.read_bytes())["weight_map"].values())):
        state.update(_read_file(path.parent / name))
    return state


def _read_file(file: Path) -> Any:
    with file.open("rb") as stream:
        # A safetensors file starts with the length of a header in JSON. Its name may be a hash.
        is_safetensors = stream.read(9).endswith(b"{")
    if is_safetensors:
        from safetensors.torch import load_file
    try:
        if is_safetensors:
            return load_file(file)
        return torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    except Exception as error:
        raise ValueError(
            f"{file} cannot be read as a file of weights: {error}. Nothing was loaded."
        ) from error
