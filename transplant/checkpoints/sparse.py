"""Takes a sparse tensor apart into two dense ones, its indices and its values.

A converted model holds only those parts. The parts of the tensor `graph.links` have the keys
`graph.links_sparse_indices` and `graph.links_sparse_values`, both in a captured module and in a checkpoint's `Weights`.
"""

import torch

INDICES_SUFFIX = "_sparse_indices"
VALUES_SUFFIX = "_sparse_values"
_COMPRESSED_LAYOUTS = (torch.sparse_csr, torch.sparse_csc)


def is_sparse(tensor: torch.Tensor) -> bool:
    """Return whether this is a sparse tensor that can be taken apart: COO of any rank, or a CSR or CSC matrix."""
    return bool(tensor.layout == torch.sparse_coo or (tensor.layout in _COMPRESSED_LAYOUTS and tensor.ndim == 2))


def stored_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Return the dense tensors that hold a sparse one, as its constructor takes them. The values come last."""
    tensor = tensor.detach()
    if tensor.is_sparse:  # The public methods refuse a tensor that is not coalesced.
        return tensor._indices(), tensor._values()
    if tensor.layout == torch.sparse_csr:
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    """Return the stored values, in their stored order. They share the sparse tensor's memory."""
    return stored_parts(tensor)[-1]


def sparse_indices(tensor: torch.Tensor) -> torch.Tensor:
    """Return the int64 coordinates of the stored values, as (sparse axes, values). In COO, they may repeat."""
    first, second, *_ = stored_parts(tensor)
    return first if tensor.is_sparse else compressed_to_indices(first, second, tensor.layout)


def compressed_to_indices(offsets: torch.Tensor, positions: torch.Tensor, layout: torch.layout) -> torch.Tensor:
    """Return the (2, values) coordinates of a CSR matrix, from its rows' offsets and its columns, or the like for CSC.

    No size depends on the numbers, so this can be traced.
    """
    ends = offsets[1:].long()
    ending_here = ends.new_zeros(positions.shape[0] + 1).index_add(0, ends, torch.ones_like(ends))
    coordinates = [ending_here.cumsum(0)[:-1], positions.long()]
    return torch.stack(coordinates if layout == torch.sparse_csr else coordinates[::-1])


def with_values(tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Return a sparse tensor that has the entries of `tensor` with other values, on the device of those values."""
    indices = [part.to(values.device) for part in stored_parts(tensor)[:-1]]
    if tensor.is_sparse:
        return torch.sparse_coo_tensor(
            *indices, values, tensor.shape, is_coalesced=tensor.is_coalesced(), check_invariants=False
        )
    return torch.sparse_compressed_tensor(*indices, values, tensor.shape, layout=tensor.layout, check_invariants=False)
