"""Fast recommenders for implicit feedback, on JAX.

Names are imported on first use, so that reading data and `jaxrec --help` do not wait for JAX.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
