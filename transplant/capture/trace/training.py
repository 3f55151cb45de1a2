"""Finds what a model's own code does otherwise in training mode. PyTorch's stock layers stay in eval mode meanwhile:
their mappings know how they train.
"""

import contextlib
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from transplant._support.patches import patched, reads_reported, warnings_ignored
from transplant._support.torch_private import DropoutBase, NormBase
from transplant._support.trees import leaves, map_leaves
from transplant.capture import locations
from transplant.capture.module.flatten import FlatModule
from transplant.capture.module.prepared import ParameterGuard
from transplant.capture.trace import leaf_modules
from transplant.checkpoints.messages import listed
from transplant.errors import first_line
from transplant.reference.draws import FedDraws
from transplant.registry.values import Arguments

_DROPOUTS = (
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
)


@dataclass
class Training:
    attention_dropout: dict[str, float] = field(default_factory=dict)  # by the path of the module that attends
    fork: str = ""  # where training first takes other steps, if it does
    has_noise: bool = False  # those steps draw random numbers
    notes: list[str] = field(default_factory=list)

    def left_out(self, why: str = "") -> str:
        return (
            f"In training, the PyTorch model takes other steps from {self.fork}{why and f' ({why})'}. "
            "Keras takes those of eval mode."
        )


@dataclass
class Signs:
    """What a run in eval mode shows of how the model trains."""

    asked: set[nn.Module] = field(default_factory=set)  # the modules whose `training` is read
    own_gradients: dict[str, None] = field(default_factory=dict)  # the names of custom autograd functions


@contextlib.contextmanager
def signs_of_training() -> Iterator[Signs]:
    signs, apply = Signs(), inspect.getattr_static(torch.autograd.Function, "apply")

    def noted(kind: type, *args: object, **kwargs: object) -> object:
        signs.own_gradients |= {} if kind.__module__.startswith("torch.") else {kind.__name__: None}
        return apply.__get__(None, kind)(*args, **kwargs)

    with (
        reads_reported(nn.Module, "training", signs.asked.add),
        patched(torch.autograd.Function, "apply", classmethod(noted)),
    ):
        yield signs


def _own_modules(model: nn.Module) -> list[nn.Module]:
    stock = (NormBase, DropoutBase, nn.RNNBase, nn.MultiheadAttention)
    forms = leaf_modules.whole_forms()
    others = [module for module in model.modules() if leaf_modules.entry_for(module, forms) is None]
    return [
        module
        for module in others
        if not isinstance(module, stock) and not type(module).__module__.startswith("torch.")
    ]


class _WithoutDropout(TorchFunctionMode):
    """Dropout stays in the graph as a layer that is off. `calls` and `rates` tell what the model asked for."""

    def __init__(self, is_recording: bool) -> None:
        super().__init__()
        self.is_recording, self.path = is_recording, [""]
        self.calls: list[tuple[str, str]] = []
        self.dropouts = 0
        self.rates: dict[str, set[float]] = defaultdict(set)

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[object] = (), kwargs: Arguments | None = None
    ) -> object:
        kwargs = dict(kwargs or {})
        if func in _DROPOUTS:
            args, kwargs = (), {**inspect.signature(func).bind(*args, **kwargs).arguments, "training": False}
            self.dropouts += kwargs.get("p") != 0
        elif func is functional.scaled_dot_product_attention:
            kwargs |= dict(zip(("attn_mask", "dropout_p", "is_causal"), args[3:], strict=False))
            self.rates[self.path[-1]].add(kwargs.pop("dropout_p", 0.0))
            args = args[:3]
        result = func(*args, **kwargs)
        if self.is_recording and any(True for _ in leaves(result, torch.Tensor)):
            given = map_leaves([args, kwargs], torch.Tensor, lambda tensor: list(tensor.shape))
            numbers = list(leaves(given, (int, float, str)))
            self.calls.append(
                (f"{getattr(func, '__name__', '')}{numbers}", locations.describe(locations.model_frames()))
            )
        return result


@contextlib.contextmanager
def in_training(flat: FlatModule, is_recording: bool = False) -> Iterator[_WithoutDropout]:
    with flat.prepared.rolled_back(), mock.patch.object(flat, "draws", True), _WithoutDropout(is_recording) as watch:
        for module in _own_modules(flat.model):
            vars(module)["training"] = True
        yield watch


def _recorded(flat: FlatModule, example: Sequence[torch.Tensor], watch: _WithoutDropout) -> int:
    """Runs the model, and returns how often it drew or dropped."""
    with contextlib.ExitStack() as hooks, warnings_ignored(), FedDraws() as draws:
        for path, module in flat.model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, path=path: watch.path.append(path)))
            hooks.enter_context(module.register_forward_hook(lambda *_: watch.path.__delitem__(-1)))
        flat.results([x.clone() for x in example])
    return int(draws.count + watch.dropouts)


def observe_training(flat: FlatModule, example: Sequence[torch.Tensor], signs: Signs) -> Training:
    found = Training() if signs.asked.isdisjoint(_own_modules(flat.model)) else _in_both_modes(flat, example)
    differences = {
        "the folded weight is trained directly, without its norm or constraint": flat.prepared.folded,
        "the gradient is that of `forward`, not the custom `backward`": signs.own_gradients,
    }
    found.notes += [f"In training, {how}: {listed(names)}." for how, names in differences.items() if names]
    return found


@torch.no_grad()
def _in_both_modes(flat: FlatModule, example: Sequence[torch.Tensor]) -> Training:
    with flat.prepared.rolled_back(), _WithoutDropout(is_recording=True) as plain:
        usual_draws = _recorded(flat, example, plain)
    try:
        with ParameterGuard(flat.model), torch.random.fork_rng([]), in_training(flat, is_recording=True) as training:
            draws = _recorded(flat, example, training)
    except Exception as problem:
        failed = Training(fork=locations.of_error(problem) or "its start")
        return Training(notes=[failed.left_out(f"on these inputs it fails: {first_line(problem)}")])
    found = Training({path: max(rates) for path, rates in training.rates.items() if len(rates) == 1 and max(rates)})
    if mixed := [path or "the top module" for path, rates in training.rates.items() if len(rates) > 1]:
        found.notes.append(f"In training, {mixed[0]} drops attention weights at several rates. Keras drops none there.")
    pairs = itertools.zip_longest(training.calls, plain.calls, fillvalue=("", ""))
    found.fork = next((own[1] or other[1] or "its end" for own, other in pairs if own[0] != other[0]), "")
    found.has_noise = bool(found.fork) and draws > usual_draws
    found.notes += [found.left_out()] * bool(found.fork and not found.has_noise)
    return found
