"""The checks of rows and snapshots on real simulators."""

import jax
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


def test_an_empty_deck_is_no_time_limit():
    result = reproduce("pgx:sparrow_mahjong", "time_limit_is_truncation", max_steps=150)
    assert result.status == "passed"


def test_instances_share_what_jax_compiles_and_its_settings_are_put_back():
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    assert reproduce("pgx:kuhn_poker", "seed_repeats_when_fresh", max_steps=5).status == "passed"
    assert "/jax/compilation_cache/cache_hits" in events
    assert jax.config.jax_compilation_cache_dir is None
