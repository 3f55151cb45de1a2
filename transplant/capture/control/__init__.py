"""Captures the branches and loops of a model's Python code, inside one call of `torch.export`.

Export records one path through `forward`. This package runs the code down every path, and marks the branches and loops
in export's flat graph. It is used when the first, straight-line trace finds that the path can depend on the inputs,
and when the eager runs have found a long loop.

    y = x / 255 if x.max() > 10 else x

1. The interpreter (`python/`) runs this statement. Python asks for the truth of `x.max() > 10`, a traced tensor.
2. The `PathExplorer` finds that the path condition does not decide this *predicate*. So the statement *forks*.
3. A `ForkRunner` snapshots the Python objects, and runs the statement with the answer True. That is the first *arm*.
4. It restores the snapshot, and runs the statement with the answer False. `x.max()` is replayed, and not traced again.
5. The `ArmMerger` finds that the arms differ in `y`, and binds `y` to the result of a `merge` operator.
6. After the trace, `capture/lower/regions.py` turns the marked operators into an `If` node.

The modules, from the top down:

    tracing                 the entry point, which connects the parts
    interpreter_modules     lists the modules whose code acts on the model's behalf
    python/                 runs the model's functions one statement at a time, and overrides builtins
    path_explorer           decides how much code forks at an open predicate
    loops                   traces a loop's body until it is known what the loop carries
    constant_loops          chooses the loops of constant count that stay loops, and works out their final sizes
    forking, fork_merge     run a code region once for each arm, and merge the arms
    code_regions            describes the code that those run
    path_state              holds the path condition, the run-time checks and the open arms
    side_effects            snapshots and restores Python objects
    state_comparison        finds where two states of those objects differ
    tensor_lists            represents a list that a loop fills
    memos                   looks up keys made of sizes in a cache, so that the lookup leaves no branch
    replay                  logs the calls into PyTorch, so that running code again traces nothing twice
    aliases                 detects writes in place that a merge would misdirect
    floats                  chooses the precision of the Python floats that pass through a branch or a loop
    markers                 defines the operators that mark branches and loops in the graph
    symbolic/               reasons about sizes and numbers under the path condition
    signals                 defines the exceptions that unwind the model's code

In this package, an `if` on a symbolic bool is itself a branch of the model: it forks like the model's own. So an
override can be written as ordinary Python. Use `PathState.decide` to ask without forking, and pass the result of
reasoning that a second run might not repeat through `ReplayLog.once`.

The docstring of `python/__init__.py` explains how to support one more builtin or Python construct.
"""
