"""Multi-agent environments from PettingZoo, OpenSpiel, Gym and others, as dm_env timesteps.

Every name is imported on first use, so importing the package loads no backend.
"""

import lazy_loader

__version__ = "0.3.0"

# The public names are listed once, in `__init__.pyi`, where type checkers read them too.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
