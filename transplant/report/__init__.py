"""The report of a conversion: its data, and its views as text, HTML and JSON.

`data.py` holds the facts, and `verdict.py` sums them up. Each `*_view.py` module renders the data. `report.py` joins
the data and the views into the `Report` that users get. This package needs no PyTorch.
"""
