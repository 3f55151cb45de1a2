"""Types for the annotations of modules that must be importable without loading Keras or NumPy.

A type checker sees the real classes. At run time they are all `object`.
"""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from keras import KerasTensor, Layer, Model, Variable
    from numpy import ndarray as Array
else:
    KerasTensor = Layer = Model = Variable = Array = object

PathLike = str | os.PathLike[str]

__all__ = ["Array", "KerasTensor", "Layer", "Model", "PathLike", "Variable"]
