"""Write and read values with the planners and storage of `torch.distributed.checkpoint`.

That package's `save` overwrites files in place and removes the old metadata before it renames the
new, and its errors are not `Exception`s. So we take its steps ourselves. None communicates.
"""

import dataclasses
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from shardwise.state import folder as folders

# Where a value lies in the nested state, such as ("model", "layer.weight").
Place = tuple[str | int, ...]


@dataclass(frozen=True)
class Written:
    """What one rank has put on the disk."""

    plan: dcp.SavePlan
    locations: dict[Any, Any]  # of each item in the files, as torch notes them
    files: dict[str, str]  # the checksum of each


def write(folder: Path, save: str, values: Mapping[Place, Any], rank: int) -> Written:
    """Write this rank's values to a file of its own, and wait until they are on the disk."""
    names = {place: ".".join(map(str, place)) for place in values}
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner({names[place]: value for place, value in values.items()})
    plan = planner.create_local_plan()
    # The values are on the CPU, so nothing is to be copied ahead.
    writer = dcp.FileSystemWriter(folder / save, per_thread_copy_ahead=0)
    # A plan's position in this list names its file.
    numbered = writer.prepare_global_plan([plan] * (rank + 1))[rank]
    locations = {}
    for result in writer.write_data(numbered, planner).wait() if plan.items else []:
        path = f"{save}/{result.storage_data.relative_path}"
        locations[result.index] = dataclasses.replace(result.storage_data, relative_path=path)
    paths = {location.relative_path for location in locations.values()}
    files = {path: folders.checksum(folder / path) for path in paths}
    places = {name: place for place, name in names.items()}
    return Written(dataclasses.replace(plan, planner_data=places), locations, files)


def describe(everyone: Sequence[Written]) -> bytes:
    """Torch's metadata for what the ranks wrote. It checks that their pieces make whole tensors."""
    planner = dcp.DefaultSavePlanner()
    _, metadata = planner.create_global_plan([written.plan for written in everyone])
    metadata.storage_data = {}
    for written in reversed(everyone):  # of two ranks that wrote one piece, the first counts
        metadata.storage_data.update(written.locations)
    return pickle.dumps(metadata, protocol=4)


class Reader:
    """A checkpoint's values, by their places."""

    def __init__(self, folder: Path, metadata: bytes) -> None:
        self._folder = folder
        self._metadata: dcp.Metadata = pickle.loads(metadata)
        places = self._metadata.planner_data
        self._names = {tuple(places[name]): name for name in self._metadata.state_dict_metadata}

    @property
    def places(self) -> list[Place]:
        return list(self._names)

    def blank(self, place: Place) -> torch.Tensor | None:
        """A tensor on 'meta' like the one that is stored there, or None for any other value."""
        entry = self._metadata.state_dict_metadata[self._names[place]]
        if not isinstance(entry, dcp.TensorStorageMetadata):
            return None
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")

    def spans(self) -> list[tuple[str, int, int]]:
        """The file, offset and length of each stored item."""
        locations = self._metadata.storage_data.values()
        return [(item.relative_path, item.offset, item.length) for item in locations]

    def read(self, targets: Mapping[Place, torch.Tensor | None]) -> dict[Place, Any]:
        """Fill the tensors, and give them back along with a value for each None."""
        values = {self._names[place]: target for place, target in targets.items()}
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        planner.set_up_planner(values, self._metadata)
        reader = dcp.FileSystemReader(self._folder)
        reader.set_up_storage_reader(self._metadata, False)
        reader.read_data(planner.create_local_plan(), planner).wait()
        return {place: planner.state_dict[self._names[place]] for place in targets}
