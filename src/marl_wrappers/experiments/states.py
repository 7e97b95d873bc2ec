"""Turns an executor's state into arrays and back.

A nest of arrays and plain values needs no pickle. Any other state is pickled into the entry
`pickle`, and loading it runs code.

A nest has JSON in the entry `nest`. A number, text, a boolean or None stands for itself, and any
other value is `[kind, content]`. The values of all arrays of one dtype follow each other in the
entry `0`, `1`, ...
"""

import collections
import contextlib
import io
import json
import math
import pickletools
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal

import cloudpickle
import numpy as np

from marl_wrappers.arrays.archives import has_foreign_dtype, json_bytes
from marl_wrappers.arrays.errors import require
from marl_wrappers.core.environment import Environment
from marl_wrappers.core.types import OLT
from marl_wrappers.experiments.upgrade import UpgradingUnpickler

_NEST = "nest"
_PICKLE = "pickle"
_PLAIN = (type(None), bool, int, float, str)
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_DEFAULTS = {kind.__name__: kind for kind in (int, float, list, dict)}
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class NotANestError(Exception):
    """Only a pickle can hold this value."""


def is_plain_array(value: object) -> bool:
    """Whether an `.npz` gives it back as it is."""
    return type(value) is np.ndarray and not value.dtype.hasobject and not has_foreign_dtype(value)


def nest_to_arrays(state: object, env: Environment) -> dict[str, np.ndarray]:
    """`env` is stored as a reference, since executors often hold it."""
    writer = _NestWriter(env)
    try:
        text = json_bytes(writer.node(state))
    except (RecursionError, TypeError, ValueError) as error:  # a cycle, or a dtype NumPy lacks
        raise NotANestError from error
    arrays = {
        str(number): np.concatenate(parts, dtype=dtype)
        for dtype, (number, parts) in writer.by_dtype.items()
    }
    return arrays | {_NEST: np.frombuffer(text, np.uint8)}


def nest_from_arrays(arrays: Mapping[str, np.ndarray], env: Environment) -> object:
    try:
        return _NestReader(arrays, env).value(json.loads(arrays[_NEST].tobytes()))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"The state in the checkpoint cannot be read: {error!r}.") from error


class _NestWriter:
    def __init__(self, env: Environment) -> None:
        self.by_dtype: dict[np.dtype, tuple[int, list[np.ndarray]]] = {}
        # What the nest holds twice must load as one object. Each is kept, so its id stays its own.
        self._seen: dict[int, tuple[int, object]] = {id(env): (0, env)}

    def node(self, value: object) -> object:
        if type(value) in _PLAIN:
            return value
        if id(value) in self._seen:
            return ["same", self._seen[id(value)][0]]
        node = self._kind_and_content(value)
        self._seen[id(value)] = len(self._seen), value
        return node

    def _kind_and_content(self, value: Any) -> tuple[str, object]:
        kind = type(value)
        if is_plain_array(value):
            order: Literal["C", "F"] = "F" if np.isfortran(value) else "C"
            number, parts = self.by_dtype.setdefault(value.dtype, (len(self.by_dtype), []))
            parts.append(value.ravel(order))
            return "array", [number, value.shape, order]
        if kind in _SEQUENCES.values() or kind is OLT:
            return kind.__name__, [self.node(item) for item in value]
        if kind is dict:
            return "dict", [self.node(item) for pair in value.items() for item in pair]
        name, *parts = _taken_apart(value)
        return name, [self.node(part) for part in parts]


def _taken_apart(value: Any) -> tuple[Any, ...]:
    """A kind of `_BUILDERS`, and the arguments from which that builds the value again."""
    kind = type(value)
    if isinstance(value, np.generic):
        return "scalar", np.asarray(value)
    if kind is bytes:
        return "bytes", np.frombuffer(value, np.uint8)
    if kind is complex:
        return "complex", value.real, value.imag
    if _imported_named_tuple(kind.__module__, kind.__name__) is kind:  # as optax has them
        return "namedtuple", kind.__module__, kind.__name__, tuple(value)
    if kind is collections.deque:
        return "deque", list(value), value.maxlen
    if kind is collections.OrderedDict:  # that of a PyTorch module has an attribute
        return "OrderedDict", dict(value), dict(vars(value))
    if kind is collections.defaultdict and value.default_factory in _DEFAULTS.values():
        return "defaultdict", value.default_factory.__name__, dict(value)
    if kind is random.Random:
        return "Random", value.getstate()
    if kind is np.random.RandomState and value.get_state(False)["bit_generator"] == "MT19937":
        return "RandomState", value.get_state()
    if kind is np.random.Generator and type(value.bit_generator).__name__ in _BIT_GENERATORS:
        seeds = value.bit_generator.seed_seq
        return "Generator", value.bit_generator.state, getattr(seeds, "state", {})
    if kind is getattr(sys.modules.get("torch"), "Tensor", None) and not value.requires_grad:
        return "torch", value.numpy(force=True), str(value.device)
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.Array):
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return "jax key", jax.random.key_data(value), str(jax.random.key_impl(value))
        return "jax", np.asarray(value), value.weak_type
    raise NotANestError


class _NestReader:
    def __init__(self, arrays: Mapping[str, np.ndarray], env: Environment) -> None:
        self._unread = dict(arrays)
        self._seen: list[object] = [env]

    def value(self, node: Any) -> Any:
        if type(node) in _PLAIN:
            return node
        kind, content = node
        if kind == "same":
            return self._seen[content]
        value: object
        if kind == "array":
            value = self._array(*content)
        else:
            items = [self.value(each) for each in content]
            if kind == "dict":
                value = dict(zip(items[::2], items[1::2], strict=True))
            else:
                value = _SEQUENCES[kind](items) if kind in _SEQUENCES else _BUILDERS[kind](*items)
        self._seen.append(value)
        return value

    def _array(self, number: int, shape: list[int], order: Literal["C", "F"]) -> np.ndarray:
        size = math.prod(shape)
        unread = self._unread[str(number)]
        self._unread[str(number)] = unread[size:]
        return unread[:size].reshape(shape, order=order).copy(order)


def _imported_named_tuple(module: str, name: str) -> Any:
    """Finds a class that holds nothing but its fields, without importing or calling anything."""
    kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    is_tuple = isinstance(kind, type) and kind.__bases__ == (tuple,) and "_fields" in vars(kind)
    return kind if is_tuple and module != "__main__" else None


def _named_tuple(module: str, name: str, items: tuple[object, ...]) -> object:
    kind = _imported_named_tuple(module, name)
    if kind is None or len(kind._fields) != len(items):
        raise ValueError(
            f"it needs the named tuple {module}.{name} with {len(items)} fields. Import that "
            "module beside your executor"
        )
    return tuple.__new__(kind, items)


def _ordered_dict(
    items: dict[object, object], attributes: dict[str, object]
) -> Mapping[object, object]:
    ordered = collections.OrderedDict(items)
    vars(ordered).update(attributes)
    return ordered


def _python_generator(state: tuple[Any, ...]) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def _legacy_generator(state: Any) -> np.random.RandomState:
    generator = np.random.RandomState()
    generator.set_state(state)
    return generator


def _numpy_generator(state: dict[str, Any], seeds: dict[str, Any]) -> np.random.Generator:
    kinds = {name: getattr(np.random, name) for name in _BIT_GENERATORS}
    bits = kinds[state["bit_generator"]](np.random.SeedSequence(**seeds))
    bits.state = state
    return np.random.Generator(bits)


def _jax_array(array: np.ndarray, weak_type: bool) -> object:
    jnp = require("jax.numpy", "jax")
    if weak_type:  # which only an array that is filled with a Python number has
        return jnp.full(array.shape, array.dtype.type().item()).at[...].set(array)
    return jnp.asarray(array)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "OLT": OLT,
    "scalar": lambda array: array[()],
    "bytes": np.ndarray.tobytes,
    "complex": complex,
    "namedtuple": _named_tuple,
    "deque": collections.deque,
    "OrderedDict": _ordered_dict,
    "defaultdict": lambda default, items: collections.defaultdict(_DEFAULTS[default], items),
    "Random": _python_generator,
    "RandomState": _legacy_generator,
    "Generator": _numpy_generator,
    "torch": lambda array, device: require("torch", "torch").from_numpy(array).to(device),
    "jax": _jax_array,
    "jax key": lambda data, impl: require("jax.random", "jax").wrap_key_data(data, impl=impl),
}


def pickle_to_arrays(state: object, env: Environment) -> dict[str, np.ndarray]:
    pickler = _Pickler(buffer := io.BytesIO())
    pickler.env = env
    pickler.dump(state)
    return {_PICKLE: np.frombuffer(buffer.getvalue(), np.uint8)}


def unpickle_from_arrays(arrays: Mapping[str, np.ndarray], env: Environment) -> object:
    unpickler = _Unpickler(io.BytesIO(arrays[_PICKLE].tobytes()))
    unpickler.env = env
    return unpickler.load()


def names_in_pickle(arrays: Mapping[str, np.ndarray]) -> list[str]:
    """What it imports, read without running it. This is for a message: a pickle can hide names."""
    names = []
    pushed: list[object] = [None, None]
    memo: list[object] = []
    with contextlib.suppress(ValueError, LookupError):
        for operation, argument, _ in pickletools.genops(arrays[_PICKLE].tobytes()):
            if operation.name == "GLOBAL":
                names.append(str(argument).replace(" ", ":"))
            elif operation.name == "STACK_GLOBAL":
                names.append("{}:{}".format(*pushed))
            if operation.name == "MEMOIZE":
                memo.append(pushed[-1])
            elif operation.name != "FRAME":
                recalled = operation.name.endswith("GET")
                pushed = [pushed[-1], memo[int(str(argument))] if recalled else argument]
    return list(dict.fromkeys(names))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Stores a reference in place of the environment, which executors often hold."""

    env: Environment

    def persistent_id(self, value: object) -> str | None:
        return "env" if value is self.env else None


class _Unpickler(UpgradingUnpickler):
    env: Environment

    def persistent_load(self, reference: object) -> Environment:
        return self.env
