"""Calibrates and judges the quantization of a generation bundle on text. `saving/save.py` calls `quantization.py`.

`user_data.py` reads what the user gives as `calibration`, and `english.py` holds the built-in text. `passages.py` makes
two separate sets of passages from those, with the original model in `model.py`. On one set, `statistics.py` measures
the inputs of the dense layers for the writer. On the other, the file's next tokens are compared with the original's.
"""
