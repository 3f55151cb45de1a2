"""The checkpoint that a tuned one is modelled on: its keys, its dtypes and its unchanged tensors."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from transplant import checkpoints
from transplant._support.stamps import stamp_binary
from transplant._support.state_dict_private import with_versions
from transplant.checkpoints.bundles import is_extra_state
from transplant.checkpoints.messages import listed
from transplant.checkpoints.storage import unreadable_kind
from transplant.errors import TransplantError, first_line
from transplant.parity.plan import Plan
from transplant.pipeline.job import Job
from transplant.reference import binding
from transplant.reference.torch_forms import dtype_name, from_numpy
from transplant.registry.values import Stored


class Original:
    """`tensors` is the file's set of weights, under the file's own keys."""

    def __init__(self, job: Job, plan: Plan) -> None:
        checkpoint, self._model = checkpoints.read(job.checkpoint, job.trust_pickle), plan.weights
        self._file = plan.weights
        if plan.oracle.original:  # The plan's weights are then those of the model's class.
            self._file = checkpoint.select(list(plan.weights), job.key, binding.transposed_keys(plan.program.graph))
        self.tensors = {key: x for key, x in checkpoint.sets[self._file.set_name].items() if not unreadable_kind(x)}
        self._checkpoint = checkpoint
        self.narrow_dtypes: set[str] = set()  # to which changed numbers were rounded
        prefixes = {stored.removesuffix(key) for key, stored in self._file.stored.items() if stored.endswith(key)}
        #: What picks the same weights from the new file.
        self.key = (prefixes.pop().removesuffix(".") or None) if len(prefixes) == 1 else None
        self._twins = defaultdict(list)
        for key in plan.weights:
            self._twins[plan.weights.canonical(key)].append(key)

    def keys_of(self, stored: Stored) -> list[str]:
        """All of the file's keys for one of the model's tensors."""
        assert stored.key is not None
        twins = [key for key in self._twins[self._model.canonical(stored.key)] if key in self._file]
        parts = [self._file.stored_keys(key) for key in twins]
        if not parts or len(parts[0]) > 1:
            source = f"from {listed(parts[0])}" if parts else "by a parametrization"
            raise TransplantError(
                f"'{stored.key}' has changed, but it is computed {source}, and that has no inverse. List it under "
                "'frozen' in the config before tuning, or remove the reparametrization in PyTorch before converting."
            )
        same = {_place(self.tensors[key]) for key, *_ in parts}
        return [key for key, tensor in self.tensors.items() if _place(tensor) in same]

    def rounded(self, stored: Stored, numbers: np.ndarray) -> np.ndarray:
        key = min(self.keys_of(stored), key=lambda twin: self.tensors[twin].element_size())
        dtype, given = self.tensors[key].dtype, from_numpy(numbers)
        kept = given.to(dtype).to(given.dtype)
        if not kept.isfinite().all():
            cause = f"values too large for {dtype_name(dtype)}" if given.isfinite().all() else "NaNs or infinities"
            raise TransplantError(f"'{key}' now holds {cause}. The training diverged: lower the learning rate.")
        if not torch.equal(kept, given):
            self.narrow_dtypes.add(dtype_name(dtype))
        return np.asarray(kept.numpy())

    def state_dict(self, changed: dict[Stored, np.ndarray]) -> dict[str, object]:
        """Keys that shared a tensor still do. The original's extra state and module versions are kept."""
        copies = {_place(tensor): tensor for tensor in self.tensors.values()}
        copies = {identity: tensor.detach().cpu().clone() for identity, tensor in copies.items()}
        state = {key: copies[_place(tensor)] for key, tensor in self.tensors.items()}
        for stored, numbers in changed.items():
            differs = from_numpy(numbers != stored.read())  # the rest keeps what float32 could not hold
            for key in self.keys_of(stored):
                state[key].copy_(torch.where(differs, from_numpy(numbers).to(state[key].dtype), state[key]))
        as_stored = self._checkpoint.as_stored(self._file)
        whole = OrderedDict[str, object](state) | self._checkpoint.other_entries(as_stored, is_extra_state)
        return with_versions(whole, self._checkpoint.versions(as_stored))


def _place(tensor: torch.Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def write_state(state: dict[str, Any], path: Path) -> None:
    if path.suffix == ".safetensors" and (extra := [key for key in state if not torch.is_tensor(state[key])]):
        raise TransplantError(f"A .safetensors file cannot hold the extra state {listed(extra)}. Write a .pth file.")
    with path.open("wb") as file:
        if path.suffix == ".safetensors":  # which has no shared tensors
            copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in state.items()}
            file.write(save(copies, {"format": "pt"}))
            return
        try:
            torch.save(state, file)
        except RuntimeError as problem:  # PyTorch's word for a full disk
            raise OSError(first_line(problem)) from problem
    stamp_binary(path)
