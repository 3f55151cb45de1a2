"""Turns a PyTorch module into a spec, by way of `torch.export`.

Start reading at `capture.py`, which runs stages 3 to 6 for one `Attempt`. Its caller, `pipeline/sources/module.py`,
runs stages 1 and 2. When an attempt is refused, `pipeline/sources/strategies.py` chooses the next one.

The stages, in order:

1. `module/` prepares the caller's module (eval mode, CPU, float32), gives it a flat list of tensors as its inputs and
   outputs, and rolls every change back afterwards.
2. `state/` runs the module eagerly to find its *state*: what one call writes and a later call reads. That state is
   *lifted*, which means that it becomes extra inputs and outputs.
3. `trace/` runs `torch.export`. It first traces a single path, and stops if the model's Python code could take another.
   These folders help while export runs:

   - `control/` interprets the Python code to trace every branch and loop, where a single path is not enough.
   - `overrides/` replaces the PyTorch functions that export would trace only at fixed sizes.
   - `numpy/` traces NumPy code as tensor operators.
   - `script/` decompiles TorchScript to Python.
   - `jagged/` traces nested tensors as their rows and offsets.
   - `gradients/` traces below autograd, for a model that runs a backward pass itself.

   If the model writes to itself, `state/` then traces a second call, to find state that no eager run has shown.
4. `lower/` translates the exported graph to transplant's graph. It removes in-place writes, and decomposes the
   operators that have no mapping.
5. `passes/` merges in the graphs of training mode and of warm-up calls, removes dead code, fuses patterns such as
   attention, and recovers the modules that the operators came from.
6. `to_spec.py` runs the last three of those passes, and folds the graph into a spec.

Two modules serve all stages. `attempt.py` defines the settings of an attempt, and the refusals that suggest another
one. `locations.py` tells the user's code from library code, and finds the line of the model to name in a message.
"""
