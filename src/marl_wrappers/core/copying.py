"""Copies the attributes of live objects, such as a backend, so that they can be put back later."""

import io
import pickle
import random
import sys
import types
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from typing import Any

import cloudpickle
import numpy as np

from marl_wrappers.arrays.nests import Raw

_ATOMS = {str, int, float, bool, bytes, tuple, type(None)}
_STATELESS_PACKAGES = {*sys.stdlib_module_names, "numpy", "scipy", "torch", "jax", "pygame"}
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class _Plain:
    """An object of a larger class has fields outside its `__dict__`."""


class AttributeCopy:
    """The attributes of some owners, and all that those lead to, frozen as bytes.

    Args:
        owners: They stay the same objects, and `restore` replaces their attributes.
        kept: Objects that the owners may refer to, and that are neither copied nor changed.

    Raises:
        TypeError: Something cannot be copied.
    """

    def __init__(self, owners: Sequence[object], kept: Sequence[object] = ()) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file, [*owners, *kept])
        for owner in owners:
            try:
                if type(owner).__basicsize__ > _Plain.__basicsize__:
                    raise TypeError("it has fields outside its __dict__")
                pickler.dump(vars(owner))
            except Exception as error:
                raise TypeError(
                    f"A snapshot cannot copy {type(owner).__name__} ({error}). An adapter with "
                    "snapshot() and restore() methods of its own can tell what to copy."
                ) from error
        pickler.dump(pickler.all_generators())
        self._bytes = file.getvalue()
        self._code = pickler.code
        if "pymunk" in pickler.packages:
            # Its copies lose the solver's last guess, but agree with each other. So play on one.
            self.restore(owners, kept, None)

    def restore(self, owners: Sequence[object], kept: Sequence[object], seed: int | None) -> None:
        """Takes objects like those that were copied. A seed reseeds all their generators."""
        unpickler = _Unpickler(io.BytesIO(self._bytes), [*owners, *kept, *self._code])
        attributes = [unpickler.load() for _ in owners]
        if seed is not None:
            _reseed(unpickler.load(), seed)
        for owner, own in zip(owners, attributes, strict=True):
            vars(owner).clear()
            vars(owner).update(own)


class SeparateCopy:
    """A value and all that it leads to, from which copies are built that share only code with it.

    Raises:
        TypeError: Something cannot be copied, or dropping its copy could harm the original.
    """

    def __init__(self, value: object) -> None:
        file = io.BytesIO()
        pickler = _HarmlessPickler(file, ())
        try:
            pickler.dump(value)
        except Exception as error:
            raise TypeError(f"it cannot be copied: {error}") from error
        self._bytes = file.getvalue()
        self._code = pickler.code

    def build(self) -> Raw:
        return _Unpickler(io.BytesIO(self._bytes), self._code).load()


def _reseed(generators: list[Raw], seed: int) -> None:
    seeds = np.random.SeedSequence(seed).generate_state(len(generators)).tolist()
    for generator, own in zip(generators, seeds, strict=True):
        bits = _bit_generator(generator)
        if bits is None:
            (generator.seed if isinstance(generator, random.Random) else generator.manual_seed)(own)
        elif not isinstance(generator, np.random.RandomState):
            bits.state = type(bits)(own).state
        elif isinstance(bits, np.random.MT19937):  # the only kind that `seed` takes
            generator.seed(own)
        else:  # this also drops a normal number that it has drawn ahead
            generator.set_state(np.random.RandomState(type(bits)(own)).get_state(legacy=False))


def _bit_generator(generator: Raw) -> Raw:
    """What one of NumPy's generators draws from, and None for any other."""
    if isinstance(generator, np.random.BitGenerator):
        return generator
    return getattr(generator, "_bit_generator", None)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Leaves out the live objects and all code, and notes the generators that it meets."""

    def __init__(self, file: io.BytesIO, live: Sequence[object]) -> None:
        super().__init__(file)
        self._places = {id(each): place for place, each in enumerate(live)}
        self._live_count = len(live)
        self.code: list[object] = []
        self.packages: set[str] = set()
        self._generators: list[Raw] = []
        self._engines: list[Raw] = []
        """NumPy's bit generators, which are mostly inside the former, and PyTorch's generators."""

    def all_generators(self) -> list[Raw]:
        inside = {id(_bit_generator(each)) for each in self._generators}
        return self._generators + [each for each in self._engines if id(each) not in inside]

    def persistent_id(self, value: object) -> int | None:
        if type(value) in _ATOMS:  # most values are, so this halves the time
            return None
        if id(value) not in self._places and _is_code(value):
            self._places[id(value)] = self._live_count + len(self.code)
            self.code.append(value)
        return self._places.get(id(value))

    def reducer_override(self, value: Raw) -> Any:
        package = getattr(type(value), "__module__", "").partition(".")[0]
        self.packages.add(package)
        if value is _global_numpy() or value is _global_python():  # as SciPy's distributions hold
            return _global_numpy if package == "numpy" else _global_python, ()
        if isinstance(value, _GENERATORS):
            self._generators.append(value)
        elif isinstance(value, np.random.BitGenerator) or (
            package == "torch" and isinstance(value, sys.modules["torch"].Generator)
        ):
            self._engines.append(value)
        elif type(value) is np.ndarray and _is_view(value):
            offset = value.ctypes.data - value.base.ctypes.data  # type: ignore[union-attr]
            return np.ndarray, (value.shape, value.dtype, value.base, offset, value.strides)
        elif _needs_own_recipe(value):
            return object.__new__, (type(value),), vars(value), None, None, _set_attributes
        elif package == "pygame":
            return _pygame_recipe(value)
        return super().reducer_override(value)


class _HarmlessPickler(_Pickler):
    """Also refuses objects whose copy could harm the original, for example when it is dropped."""

    def reducer_override(self, value: Raw) -> Any:
        # Sockets and locks refuse by themselves.
        if (
            hasattr(type(value), "__del__")
            or isinstance(value, BaseProcess)
            or _drives_a_module(value)
        ):
            raise TypeError(f"its {type(value).__name__} may own something outside itself")
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    """Puts back the live objects and the code that `_Pickler` has left out."""

    def __init__(self, file: io.BytesIO, left_out: list[object]) -> None:
        super().__init__(file)
        self._left_out = left_out

    def persistent_load(self, place: int) -> object:
        return self._left_out[place]


def _is_code(value: object) -> bool:
    """A closure or a default argument may hold a part of the game, so it is not just code."""
    if isinstance(value, types.FunctionType):
        return not (value.__closure__ or value.__defaults__ or value.__kwdefaults__)
    return isinstance(value, (type, types.ModuleType)) or type(value) is object  # a marker


def pickles_by_default(kind: type) -> bool:
    """Whether a class has none of pickle's hooks. A dict or a list has its own `__new__`."""
    hooks = "__new__", "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__"
    return all(getattr(kind, name, None) is getattr(object, name, None) for name in hooks)


def _needs_own_recipe(value: object) -> bool:
    kind = type(value)
    forwards = hasattr(kind, "__getattr__") and kind.__basicsize__ <= _Plain.__basicsize__
    if forwards and pickles_by_default(kind):
        # Unpickling asks the empty object for `__setstate__`, which a forwarding one asks itself.
        return hasattr(value, "__dict__")
    return "_ezpickle_args" in getattr(value, "__dict__", ())  # it would become a new game


def _global_numpy() -> object:
    return np.random.random.__self__  # type: ignore[attr-defined]


def _global_python() -> object:
    return random.random.__self__  # type: ignore[attr-defined]


def _drives_a_module(value: object) -> bool:
    """Whether it holds a module such as pybullet or libsumo, which has the simulation itself."""
    held = getattr(value, "__dict__", {}).values()
    packages = (each.__name__.partition(".")[0] for each in held if type(each) is types.ModuleType)
    return any(name not in _STATELESS_PACKAGES for name in packages)


def _is_view(array: np.ndarray) -> bool:
    """Whether it shares its values with another array. Plain pickling would part the two."""
    base = array.base
    return type(base) is np.ndarray and base.flags.forc and not base.dtype.hasobject


def _set_attributes(owner: object, attributes: dict[str, object]) -> None:
    owner.__dict__.update(attributes)


def _pygame_recipe(value: Raw) -> Any:
    """Games that draw hold these, whether they are rendered or not, and some observe the screen."""
    pygame = sys.modules["pygame"]
    if isinstance(value, pygame.Surface):
        if value is pygame.display.get_surface():
            return pygame.display.get_surface, ()
        alpha = value.get_flags() & pygame.SRCALPHA
        form = (value.get_size(), alpha, value.get_bitsize(), value.get_masks())
        palette = value.get_palette() if value.get_bitsize() == 8 else None
        return _surface, (form, value.get_buffer().raw, palette, value.get_colorkey())
    if isinstance(value, pygame.time.Clock):
        return pygame.time.Clock, ()
    if type(value).__module__.endswith("freetype"):
        return _font, (value.path, value.size)
    return NotImplemented


def _surface(form: tuple[Raw, ...], pixels: bytes, palette: Raw, colorkey: Raw) -> object:
    import pygame

    surface = pygame.Surface(*form)
    surface.get_buffer().write(pixels)
    if palette:
        surface.set_palette(palette)
    surface.set_colorkey(colorkey)
    return surface


def _font(path: str, size: float) -> object:
    import pygame.freetype

    return pygame.freetype.Font(path, size)
