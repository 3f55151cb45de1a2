"""Finds what a module remembers between calls, and turns that into inputs and outputs.

*State* is whatever one call of `forward` writes and a later call reads. A *path*, such as "encoder.history[0]", names
the attribute or item that holds it. State is found in two ways:

- By eager runs, before the trace. `discover.py` drives `detect.py`, which uses `taint.py` and `sentinels.py`.
- By tracing, which also covers the branches that no eager run takes. `writes.py` records what a traced call writes,
  and `later_calls.py` traces the next call and uses `dataflow.py` to see whether that call reads it.

Once the paths are known, `infer.py` works out the tensors that represent them, and `lifted.py` moves those tensors into
the module before each call and out of it afterwards.
"""
