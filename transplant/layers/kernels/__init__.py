"""Plain TensorFlow functions, which the layers wrap and a `Formula` calls by name."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
