"""Decides whether a converted model or a saved file passes, and turns a failure into a `ParityError` with a report.

| Class | Its job |
|---|---|
| `Validator` | Picks the samples and the comparator for one model or file, and raises if the result is a failure. |
| `TorchValidator` | Adds what needs PyTorch's graph: it finds the layer that differs, and compares gradients. |
| `DeviceValidator` | Opens a file on the GPU or in TFLite Micro, and has the `Validator` check it there. |

The measuring itself is done by the comparators in `parity/comparison/`, against a `ReferenceModel`.
`axis_names.py`, `interfaces.py` and `images.py` prepare what the report shows of the inputs and outputs.
"""
