"""The checks of rows and snapshots on real simulators."""

import pytest

from marl_wrappers.factory import Recipe
from marl_wrappers.testing import reproduce

BALANCE = Recipe.of("vmas:balance", {"max_steps": 5})


@pytest.mark.parametrize(
    ("factory", "check"),
    [
        (BALANCE, "rows_are_independent"),
        (BALANCE, "final_observation_survives"),
        ("pgx:tic_tac_toe", "rows_are_independent"),
        ("pgx:tic_tac_toe", "snapshots_are_independent"),
    ],
)
def test_no_false_alarm(factory, check):
    assert reproduce(factory, check, max_steps=20).status == "passed"
