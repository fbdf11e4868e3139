"""A connection pool that serves any number of tenants from one hard budget."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forebay._public import *  # noqa: F403

    __version__: str
else:
    # The names load together at the first use of one, so that a command starts without the pool.

    def __getattr__(name):
        if name == "__version__":
            return _import_module("importlib.metadata").version("forebay")
        if name == "__all__" or not name.startswith("_"):
            public = _import_module("forebay._public")
            globals().update({each: getattr(public, each) for each in ("__all__", *public.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'forebay' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return [*__getattr__("__all__"), *(name for name in globals() if name.startswith("__"))]
