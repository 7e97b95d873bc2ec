"""Policies that hold random generators in every usual way. Ray sends a module's by name."""

import functools
import random

import numpy as np

import marl_wrappers as mw

rng = np.random.default_rng(0)


def from_module(seen):
    return rng.integers(5, size=len(seen.terminal))


def from_global_generators(seen):
    return [(random.randrange(5) + np.random.randint(5)) % 5 for _ in seen.terminal]  # noqa: NPY002


def from_argument(draw, seen):
    return [draw(5) for _ in seen.terminal]


def from_closure(own):
    return lambda seen: own.integers(5, size=len(seen.terminal))


class FromMethod(mw.Policy):
    def act(self, seen, context):
        return from_module(seen)


class FromAttribute(mw.Policy):
    def __init__(self):
        self.parts = {"noise": [np.random.RandomState(0)]}

    def act(self, seen, context):
        return self.parts["noise"][0].randint(5, size=len(seen.terminal))


def policies():
    return {
        "module": from_module,
        "global": from_global_generators,
        "argument": functools.partial(from_argument, random.Random(0).randrange),
        "closure": from_closure(np.random.default_rng(0)),
        "method": FromMethod(),
        "attribute": FromAttribute(),
    }
