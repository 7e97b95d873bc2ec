"""Runs the conformance checks over every environment of the installed backends.

    python -m tests.testing.sweep [--max-steps N] [--every N] [FAMILY ...]

The family `broken` scores these checks and PettingZoo's own on the deliberately broken
environments. The families of `OPTIONAL` need their packages, and run only if they are named.
"""

import argparse
import functools
import importlib
import os
import time
from collections import defaultdict

import gymnasium
import pettingzoo

from marl_wrappers.adapters.registry import known_ids
from marl_wrappers.factory import Recipe
from marl_wrappers.testing import check_environment


def _pettingzoo(wanted):
    importlib.import_module("mpe2")
    forms = {"sequential": pettingzoo.aec_registry, "parallel": pettingzoo.parallel_registry}
    return [
        (f"pettingzoo:{name}", {"env_type": form})
        for form, registry in forms.items()
        for name in sorted(registry)
        if name.partition("/")[0] in wanted
    ]


def _openspiel():
    openspiel_games = importlib.import_module("marl_wrappers.adapters.openspiel.games")
    names = {*openspiel_games.known_ids(), "coop_to_1p"}  # it loads, though its type says not
    return [(f"openspiel:{name}", {}) for name in sorted(names)]


def _registered_by(package):
    importlib.import_module(package)
    specs = gymnasium.registry.values()
    return [(f"gymnasium:{package}:{s.id}", {}) for s in specs if package in str(s.entry_point)]


FAMILIES = {
    "pettingzoo": lambda: _pettingzoo({"classic", "butterfly", "sisl"}),
    "mpe2": lambda: _pettingzoo({"mpe"}),
    "openspiel": _openspiel,
    "lbforaging": lambda: _registered_by("lbforaging"),
    "rware": lambda: _registered_by("rware"),
}


def _simulator(scheme, **options):
    return [(name, options) for name in known_ids() if name.startswith(f"{scheme}:")]


def _vmas():
    """Its scenarios have no time limit of their own."""
    return [(Recipe.of(name, {"max_steps": 10}), {}) for name, _ in _simulator("vmas")]


def _rllib():
    games = [
        "tic_tac_toe:TicTacToe",
        "rock_paper_scissors:RockPaperScissors",
        "guess_the_number_game:GuessTheNumberGame",
    ]
    package = "ray.rllib.examples.envs.classes.multi_agent"
    poles = (f"{package}:MultiAgentCartPole", {"config": {"num_agents": 2}})
    return [*((f"{package}.{game}", {"config": {}}) for game in games), poles]


def _dm_control():
    soccer = {"team_size": 1, "time_limit": 0.25, "random_state": 0}
    cartpole = {"domain_name": "cartpole", "task_name": "swingup"}
    return [("dm_control.locomotion.soccer:load", soccer), ("dm_control.suite:load", cartpole)]


def _ma_gym():
    games = ["switch:Switch", "checkers:Checkers", "predator_prey:PredatorPrey"]
    return [(f"ma_gym.envs.{game}", {}) for game in games]


def _pogema():
    pogema = importlib.import_module("pogema")

    def game(integration):
        return pogema.pogema_v0(pogema.GridConfig(num_agents=4, seed=1, integration=integration))

    forms = {None: {"multi_agent": True}, "PettingZoo": {}, "PyMARL": {}}
    return [(functools.partial(game, form), options) for form, options in forms.items()]


OPTIONAL = {
    "pgx": lambda: _simulator("pgx"),
    "jaxmarl": lambda: _simulator("jaxmarl"),
    "jumanji": lambda: _simulator("jumanji"),
    "vmas": _vmas,
    "rllib": _rllib,
    "dm_control": _dm_control,
    "ma_gym": _ma_gym,
    "pogema": _pogema,
}


def sweep(family, max_steps, every):
    started, tally = time.process_time(), defaultdict(int)
    targets = (FAMILIES | OPTIONAL)[family]()[::every]
    for name, options in targets:
        report = check_environment(name, max_steps=max_steps, **options)
        label = " ".join(map(str, [report.environment, *options.values()]))
        print(f"{label}: {len(report.results) - len(report.skipped)} checks ran", flush=True)
        for result in report.failures + report.warnings:
            tally[result.status, result.check] += 1
            print(f"{label}: {result.status} {result.check}: {result.found:.150}", flush=True)
    print(f"== {family}: {len(targets)} environments, {time.process_time() - started:.0f} CPU s")
    for (status, check), count in sorted(tally.items()):
        print(f"== {count:5} {status} {check}", flush=True)


def main():
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("families", nargs="*", default=["broken", *FAMILIES], metavar="FAMILY")
    parser.add_argument("--max-steps", type=int, default=1000)
    parser.add_argument("--every", type=int, default=1, help="take every Nth environment")
    arguments = parser.parse_args()
    for unknown in set(arguments.families) - {"broken", *FAMILIES, *OPTIONAL}:
        parser.error(f"{unknown!r} is not one of {['broken', *FAMILIES, *OPTIONAL]}")
    for family in arguments.families:
        if family == "broken":
            importlib.import_module("tests.testing.comparison").compare()
        else:
            sweep(family, arguments.max_steps, arguments.every)


if __name__ == "__main__":
    main()
