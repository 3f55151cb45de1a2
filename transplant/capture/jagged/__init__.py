"""Traces the jagged nested tensors that a model makes inside `forward`, as their rows and their offsets.

A jagged tensor holds a batch of sequences of different lengths. Their *rows* lie one after the other in one tensor, and
the *offsets* say where each sequence begins. The axis along the sequences is the *ragged axis*. Neither export nor
Keras has such a tensor, so during a trace the model gets a `JaggedTensor`, whose functions use ordinary operators:

    nested_tensor_from_jagged(rows, offsets).relu().sum(1)    ->    zeros.index_add(0, sequence_of_row, relu(rows))

    hooks        overrides the functions that make a jagged tensor, and defines what the model gets
    functions    computes each of PyTorch's functions on the rows
    rows         holds the rows and the offsets, and moves values between rows, sequences and a padded batch
"""
