"""Record one run of a parallel program, then find what limits it by replay."""

import lazy_loader

__version__ = "0.1.0"

# Each name in __init__.pyi is imported on first use, so that a command pays only for what it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
