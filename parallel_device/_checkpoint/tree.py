"""Saving and loading trees."""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from .._api.device import ParallelDevice
from .._api.variable import Variable
from .._dispatch.results import holding, on_host, read
from .._dispatch.value import Value
from .._ir.types import Array, DType, Function, Shape
from .._numpy.random import generators
from .._numpy.random.per_device import Generator
from .._runtime.waiting import locked
from .._sharding.creation import from_blocks
from .._sharding.spans import is_large
from .._status import CheckpointError
from .._tensor.operands import host_array, is_array_like
from .._tensor.plain_tensors import from_plain, is_array, is_split
from .._tensor.tensor import ParallelTensor
from .file import ArrayReader, JsonObject, PathLike, damage_in, read_header, write_file
from .places import open_file

DEEPEST = 100

Axes = int | Mapping[str, int] | None

_JSON_SCALARS = (str, int, float, bool, type(None))
_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_LARGEST_POOL = 256
_LARGEST_SEED = 1024
"""In 32-bit words. Mixing a seed into its pool takes time that grows with both."""


def _plain_state(state: object) -> Any:
    if isinstance(state, dict):
        return {key: _plain_state(each) for key, each in state.items()}
    if isinstance(state, list | tuple | range):
        return [_plain_state(each) for each in state]
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state


def _generator(state: JsonObject) -> np.random.Generator:
    """The generator with a saved state, which is validated first."""
    if state["bit_generator"] not in _BIT_GENERATORS:
        raise TypeError(f"A checkpoint holds generators of {', '.join(_BIT_GENERATORS)}: got {state['bit_generator']}.")
    # NumPy uses these two as indices, unchecked.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("A generator's position is outside its buffer.")
    source = getattr(np.random, state["bit_generator"])(_seed_sequence(state["seed"]) if "seed" in state else 0)
    source.state = {key: each for key, each in state.items() if key not in ("seed", "gives_tensors")}
    kind: type[np.random.Generator] = generators.Generator if state.get("gives_tensors") else np.random.Generator
    return kind(source)


def _seed_sequence(seed: JsonObject) -> np.random.SeedSequence:
    """The saved seed sequence, from which ``Generator.spawn`` derives new streams."""
    entropy = seed["entropy"]
    numbers = [*(entropy if isinstance(entropy, list) else [entropy]), *seed["spawn_key"]]
    if seed["pool_size"] > _LARGEST_POOL or sum(each.bit_length() // 32 + 1 for each in numbers) > _LARGEST_SEED:
        raise ValueError(
            f"A generator in a checkpoint can have a seed of {_LARGEST_SEED} words and a pool of {_LARGEST_POOL}, "
            "and this one has more. Seed it with less."
        )
    return np.random.SeedSequence(**seed)


def _state_of(generator: np.random.Generator) -> JsonObject:
    state: JsonObject = dict(generator.bit_generator.state)
    if isinstance(seed := generator.bit_generator.seed_seq, np.random.SeedSequence):
        state["seed"] = seed.state
    if issubclass(type(generator), generators.Generator):
        state["gives_tensors"] = True
    plain: JsonObject = _plain_state(state)
    _generator(plain)  # What could not be loaded is refused now.
    return plain


class _Saver:
    """Splits a tree into named host arrays and a JSON description."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._tensors: list[tuple[ParallelTensor, str, JsonObject]] = []
        """Each tensor with its name and its manifest node, which `read_tensors` fills in."""

    def _add(self, name: str, array: ArrayLike) -> str:
        if name in self.arrays or name == "__metadata__":
            raise ValueError(
                f"Two entries of the checkpoint would both be named {name!r}. Keys are joined with '/', and each "
                "device's component adds its number. Rename one of them."
            )
        self.arrays[name] = cast(Array, array) if is_split(array) else np.asarray(array)
        return name

    def describe(self, node: object, keys: tuple[str, ...]) -> JsonObject:
        name = "/".join(keys) if keys else "value"
        if len(keys) > DEEPEST:
            raise ValueError(f"A checkpoint's tree can be at most {DEEPEST} levels deep, and must not contain itself.")
        if isinstance(node, ParallelTensor):
            self._tensors.append((node, name, {}))
            return self._tensors[-1][2]
        if isinstance(node, np.generic) or is_array_like(node):
            return {"scalar" if isinstance(node, np.generic) else "array": self._add(name, host_array(node))}
        if isinstance(node, _JSON_SCALARS):
            return {"value": node}
        if isinstance(node, dict):
            if odd := [key for key in node if not isinstance(key, _JSON_SCALARS)]:
                raise TypeError(f"The keys in a checkpoint must be strings or numbers: got {odd[0]!r} in {name!r}.")
            return {"dict": [[key, self.describe(each, (*keys, str(key)))] for key, each in node.items()]}
        if isinstance(node, list | tuple):
            children = [self.describe(each, (*keys, str(place))) for place, each in enumerate(node)]
            return {"list" if isinstance(node, list) else "tuple": children}
        if isinstance(node, Generator):
            return {"generators": node._states()}
        if isinstance(node, np.random.Generator):
            return {"generator": _state_of(node)}
        raise TypeError(
            f"A checkpoint holds tensors, arrays, generators and JSON scalars in dicts, lists and tuples: "
            f"got {type(node).__name__} at {name!r}."
        )

    def read_tensors(self) -> None:
        """Take all tensors' values at one moment, between variable updates, then wait for them and fill in `arrays`."""
        values: dict[int, Value] = {}
        frozen: dict[int, Any] = {}
        firsts: dict[int, str] = {}

        def take(device: ParallelDevice) -> None:
            own = [tensor for tensor, _, _ in self._tensors if tensor.device is device]
            frozen.update({id(tensor): tensor._frozen() for tensor in own if is_split(tensor)})
            own = [tensor for tensor in own if not is_split(tensor)]
            held = holds.enter_context(holding(device._dispatcher, [tensor._ref.get() for tensor in own]))
            values.update(zip(map(id, own), held))

        with contextlib.ExitStack() as holds:
            for device in dict.fromkeys([tensor.device for tensor, _, _ in self._tensors]):
                locked(device._assigning, take, device)
            for tensor, name, node in self._tensors:
                if is_split(tensor):  # It is fetched in blocks, as the file is written.
                    node.update(tensor=[self._add(name, frozen[id(tensor)].wait())], replicated=True, variable=False)
                else:
                    node.update(self._tensor(tensor, values[id(tensor)], name))
                node.update({"is_array": True} if is_array(tensor) else {})
                first = firsts.setdefault(id(tensor), node["tensor"][0])
                if node["variable"] and first != node["tensor"][0]:
                    node["same_as"] = first

    def _tensor(self, tensor: ParallelTensor, value: Value, name: str) -> JsonObject:
        dispatcher = tensor.device._dispatcher
        parts = read(dispatcher, [value], [0] if value.replicated else None)
        names = [
            self._add(name if value.replicated else f"{name}/{index}", on_host(dispatcher, part, index))
            for index, (part,) in enumerate(parts)
        ]
        node = {"tensor": names, "replicated": value.replicated, "variable": isinstance(tensor, Variable)}
        return node | {"scalar": True} if all(meta.scalar for meta in tensor._spec().metas) else node


def save(path: PathLike, tree: object) -> None:
    """Wait for a tree, and write it as one safetensors file, atomically. `path` may be an fsspec URL."""
    saver = _Saver()
    description = saver.describe(tree, ())
    saver.read_tensors()
    write_file(path, saver.arrays, description)


class CheckpointReader:
    """Reads single arrays of a checkpoint, and no more than it is asked for. It needs no device, and waits for none.

    Names are the keys of the tree joined with ``/``. An entry that is not replicated is ``name/0``, ``name/1``, ...
    """

    def __init__(self, path: PathLike) -> None:
        self._path = os.fspath(path)
        with open_file(self._path) as file:
            self._entries, _ = read_header(file, self._path)
        self.shapes: dict[str, Shape] = {name: entry.shape for name, entry in self._entries.items()}
        self.dtypes: dict[str, DType] = {name: entry.dtype for name, entry in self._entries.items()}

    def read(self, name: str) -> Array:
        """Read the array `name` from the file, verify its checksum, and return it. Blocks on the file only."""
        if name not in self._entries:
            raise KeyError(f"{self._path} has no entry {name!r}. Its names are the keys of .shapes.")
        with open_file(self._path) as file:
            try:
                return ArrayReader(file, self._path, name, self._entries[name]).read_all()
            except CheckpointError as error:
                error.add_note("If the file was saved again after this reader was made, make a new reader.")
                raise


class _Loader:
    """Builds a saved tree. It reads and checks all before placing any, so that no other error looks like damage."""

    def __init__(self, reader: Callable[[str], ArrayReader], device: ParallelDevice, reshard_axis: Axes) -> None:
        self._reader = reader
        self._device = device
        self._axes = reshard_axis
        self._entries: dict[str, str] = {}
        """Each tensor's entry name, with the name of its first array. Tied variables share the latter."""
        self._tensors: dict[str, Callable[[], object]] = {}
        """The builder of each tensor, by the name of its first array."""

    def _array(self, name: str) -> Array:
        return self._reader(name).read_all()

    def _whole_array(self, name: str, is_scalar: bool) -> Callable[[], object]:
        """The builder of an `Array`. One that will be split is read and checked as it is placed, a block at a time."""
        reader, device = self._reader(name), self._device
        shape, dtype = reader.entry.shape, reader.entry.dtype
        self._entries[name] = name
        if device._splits and is_large(shape, dtype.itemsize):
            return lambda: from_blocks(device, shape, dtype, reader.read)
        arrays = [reader.read_all()]
        return lambda: from_plain(self._tensor(name, arrays, True, False, is_scalar), False)

    def parse(self, node: JsonObject, depth: int = 0) -> Callable[[], object]:
        """Read and check the arrays under `node`, and return a function that builds that subtree on the device."""
        if depth > DEEPEST:
            raise ValueError(f"its tree is over {DEEPEST} levels deep")
        if "tensor" in node and node.get("is_array"):
            (name,) = node["tensor"]
            return self._whole_array(name, bool(node.get("scalar")))
        if "tensor" in node:
            names, arrays = node["tensor"], [self._array(name) for name in node["tensor"]]
            if len({array.dtype for array in arrays}) != 1 or (node["replicated"] and len(arrays) > 1):
                raise ValueError(f"the arrays {names} are not the components of one tensor")
            entry = names[0] if node["replicated"] else names[0].removesuffix("/0")
            self._entries[entry] = node.get("same_as", names[0])
            if "same_as" in node:
                return self._tensors[node["same_as"]]
            traits = bool(node["replicated"]), bool(node["variable"]), bool(node.get("scalar"))
            self._tensors[names[0]] = functools.cache(lambda: self._tensor(names[0], arrays, *traits))
            return self._tensors[names[0]]
        ((kind, content),) = node.items()
        if kind == "dict":
            items = {key: self.parse(each, depth + 1) for key, each in content}
            return lambda: {key: build() for key, build in items.items()}
        if kind in ("list", "tuple"):
            builders = [self.parse(each, depth + 1) for each in content]
            return lambda: (list if kind == "list" else tuple)(build() for build in builders)
        if kind == "generators":
            if {state["bit_generator"] for state in content} != {"PCG64"}:
                raise ValueError("the generators of a device must be PCG64")
            saved = [_generator(state) for state in content]
            return lambda: self._generators(saved)
        readers: dict[str, Function] = {"array": self._array, "scalar": lambda name: self._array(name)[()]}
        value = content if kind == "value" else _generator(content) if kind == "generator" else readers[kind](content)
        return lambda: value

    def _tensor(
        self, name: str, arrays: list[Array], is_replicated: bool, is_variable: bool, is_scalar: bool
    ) -> object:
        """The tensor or variable for `arrays`. It takes them over, so that there is no second copy of the data."""
        tensor = self._device.replicate(arrays[0], copy=False) if is_replicated else self._pack_or_reshard(name, arrays)
        arrays.clear()
        return Variable(tensor) if is_variable else tensor[()] if is_scalar else tensor

    def check_names(self) -> None:
        """After `parse`: refuse an axis that is given for no tensor of the file."""
        if isinstance(self._axes, Mapping) and (unknown := [name for name in self._axes if name not in self._entries]):
            raise ValueError(
                f"reshard_axis names {unknown}, but the checkpoint's tensors are {list(self._entries)}. "
                "A name is the keys of the tree joined with '/', with no device number."
            )

    def _count_error(self, what: str, count: int, remedy: str) -> ValueError:
        return ValueError(
            f"{what} was saved from {count} devices, and is being loaded on {len(self._device)}. {remedy}"
        )

    def _pack_or_reshard(self, first: str, arrays: list[Array]) -> ParallelTensor:
        """A tensor from per-device arrays, resharded if they were saved from another number of devices."""
        if len(arrays) == len(self._device):
            return self._device.pack(arrays, copy=False)
        name = first.removesuffix("/0")
        if isinstance(self._axes, Mapping):
            axes = {axis for entry, axis in self._axes.items() if self._entries[entry] == first}
        else:
            axes = set() if self._axes is None else {self._axes}
        if not axes:
            remedy = f"Give the axis along which it was split, as in reshard_axis={{{name!r}: 0}}."
            raise self._count_error(repr(name), len(arrays), remedy)
        if len(axes) > 1:
            raise ValueError(f"{name!r} is one variable with several names, so it needs one axis: got {sorted(axes)}.")
        (axis,) = axes
        try:
            whole = np.concatenate([np.atleast_1d(array) for array in arrays], axis, dtype=arrays[0].dtype)
        except ValueError as error:
            raise ValueError(
                f"The components of {name!r} cannot be joined along axis {axis}: their shapes are "
                f"{[array.shape for array in arrays]}. Give each entry its own axis, with a dict as reshard_axis, "
                f"or load it on {len(arrays)} devices."
            ) from error
        return self._device.shard(whole, axis)

    def _generators(self, saved: list[np.random.Generator]) -> Generator:
        """The per-device generator. Devices that the checkpoint lacks get saved streams jumped far ahead."""
        if len(saved) != len(self._device) and self._axes is None:
            raise self._count_error("A generator", len(saved), "To allow that, pass reshard_axis, if only as {}.")
        sources: list[Any] = [each.bit_generator for each in saved]
        count = len(saved)
        extra = [sources[index % count].jumped(index // count) for index in range(count, len(self._device))]
        return Generator(self._device, [*saved, *map(np.random.Generator, extra)][: len(self._device)])


def _checked_axes(axes: Axes) -> Axes:
    try:
        if isinstance(axes, Mapping):
            return {name: operator.index(axis) for name, axis in axes.items()}
        return None if axes is None else operator.index(axes)
    except TypeError:
        raise TypeError(
            f"reshard_axis must be an integer, or a flat dict of them such as {{'layer/w': 1}}: got {axes!r}."
        ) from None


def load(path: PathLike, dev: ParallelDevice, *, reshard_axis: Axes = None) -> Any:
    """The tree that `save` wrote, with its tensors on `dev`. Blocks on the file, and does not wait for the devices.

    Another program's safetensors file loads as a flat dict. Entries that are not replicated need as many devices as
    they were saved from, or `reshard_axis`: the axis along which they were split, as one for all or as a dict by entry
    name. The file does not record that axis.
    """
    if not isinstance(dev, ParallelDevice):
        raise TypeError(f"load needs a ParallelDevice: got {type(dev).__name__}. Without one, use CheckpointReader.")
    path, axes = os.fspath(path), _checked_axes(reshard_axis)
    with open_file(path) as file:
        entries, description = read_header(file, path)
        # Each entry is used once, so a file cannot ask for more memory than its length.
        loader = _Loader(lambda name: ArrayReader(file, path, name, entries.pop(name)), dev, axes)
        with damage_in(path):
            build = loader.parse(description)
        loader.check_names()
        return build()
