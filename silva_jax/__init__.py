"""Deep equilibrium models in JAX.

`__init__.pyi` lists every public name. Each is imported on first use, so that the command line
starts at once and a solver's user loads no plotting, data or flax code.
"""

import lazy_loader

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
