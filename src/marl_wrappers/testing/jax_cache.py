"""Lets JAX compile a simulator once, although the checks make some twenty instances of it."""

import contextlib
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def jax_cache_in(folder: str) -> Iterator[None]:
    """Has JAX keep its programs in `folder` for the time, unless it has a cache already."""
    if "jax" not in sys.modules:
        yield
        return
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    if jax.config.jax_compilation_cache_dir:
        yield
        return

    def configure(settings: dict[str, object]) -> None:
        for name, value in settings.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()  # JAX reads the settings only once otherwise

    ours = {"jax_compilation_cache_dir": folder, "jax_persistent_cache_min_compile_time_secs": 0}
    usual = {name: getattr(jax.config, name) for name in ours}
    configure(ours)
    try:
        yield
    finally:
        configure(usual)
