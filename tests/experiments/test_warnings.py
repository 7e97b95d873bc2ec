"""A setting that cannot do what it was given for is warned of, and the run goes on."""

import pytest

from tests.experiments.reading import rows

LESSONS = {"measure": "progress", "thresholds": [0.5], "parameters": {"prize": [1, 2]}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eval_episodes": 2}, "without --eval-every"),
        ({"num_workers": 2}, "no effect on one run"),
        ({"curriculum": LESSONS | {"signal_smoothing": True}}, "signal_smoothing has no effect"),
        ({"curriculum": LESSONS, "env_args": {"prize": 5}}, r"\['prize'\], which the curriculum"),
    ],
)
def test_a_setting_without_effect(run, settings, message):
    with pytest.warns(UserWarning, match=message):
        assert rows(run(episodes=2, **settings))
