"""Export JAX functions as SavedModels that run on the TensorFlow you have deployed.

    model = jaxship.Model(apply, params=params, inputs={"ids": "i32[b,s]"}, constraints=["s <= 512"])
    jaxship.export(model, "models/minilm", target="tf-2.18", verify=True)

The names in `__all__`, and those of `jaxship.tf`, are the public API. Every other module is private.
"""

import lazy_loader

# The names are listed in __init__.pyi, and loaded on first use: importing JAX takes most of a second.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("__version__", "tf")]  # TensorFlow may not be installed.


def __dir__() -> list[str]:
    return __all__
