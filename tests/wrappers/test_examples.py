"""Runs the example in the docstring of each public wrapper."""

import doctest
import inspect

import pytest

import marl_wrappers as mw

PUBLIC = [getattr(mw, name) for name in mw.__all__]
WRAPPERS = [each for each in PUBLIC if inspect.isclass(each) and issubclass(each, mw.Wrapper)]


@pytest.mark.parametrize("wrapper", WRAPPERS, ids=lambda wrapper: wrapper.__name__)
def test_the_example_gives_the_output_that_it_shows(wrapper, monkeypatch):
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")  # the image examples start pygame
    name = wrapper.__name__
    test = doctest.DocTestParser().get_doctest(wrapper.__doc__, {}, name, None, None)
    assert any(f"mw.{name}" in line.source for line in test.examples), "It needs an example."
    assert any(line.want for line in test.examples), "The example must show some output."
    assert doctest.DocTestRunner(verbose=False).run(test).failed == 0
