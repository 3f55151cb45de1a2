"""Module recovery, graph in and graph out."""

import pytest
from helpers.ir_graphs import node, out, value
from torch import nn

from transplant.capture.lower.translate import StoredKeys
from transplant.capture.passes.recover_modules import declare_stored_tensors, recover_modules
from transplant.ir import Scope

pytestmark = pytest.mark.unit


class Model(nn.ModuleDict):
    """Named modules, with a graph value for each of their tensors."""

    def __init__(self, **modules):
        super().__init__(modules)
        self.stored, self.value_of = {}, {}
        state = self.state_dict(keep_vars=True)
        for tensor in dict.fromkeys(state.values()):
            keys = tuple(key for key in state if state[key] is tensor)
            stored_value = value(*tensor.shape)
            self.stored[stored_value] = StoredKeys(keys, isinstance(tensor, nn.Parameter))
            self.value_of.update(dict.fromkeys(keys, stored_value))

    def call(self, layer_type, x, path, tensors, **arguments):
        weights = {name: self.value_of[f"{path}.{name}"] for name in tensors.split()}
        return node(layer_type, input=x, scopes=self.inside(path), **weights, **arguments)

    def inside(self, path):
        return (Scope(path, type(self[path]).__name__, path),)

    def recover(self, *nodes):
        recover_modules(list(nodes), self.stored, self)
        return [(recovered.type, recovered.name) for recovered in nodes]


def test_a_convolution_gets_its_class_and_its_name():
    model, x = Model(conv=nn.Conv2d(3, 4, 3, stride=2)), value(1, 3, 8, 8)
    call = model.call("conv2d", x, "conv", "weight bias", stride=2, groups=1)
    assert model.recover(call) == [("Conv2d", "conv")]
    assert call.arguments == {"input": x, "stride": 2}
    assert call.keys == ["conv.weight", "conv.bias"]


def test_the_rank_chooses_the_class_and_the_tensors_choose_the_flags():
    model = Model(norm=nn.BatchNorm1d(3, affine=False))
    call = model.call("batch_norm", value(2, 3, 5), "norm", "running_mean running_var")
    assert model.recover(call) == [("BatchNorm1d", "norm")]
    assert call.arguments["affine"] is False


def test_a_tied_weight_is_named_after_the_module_that_was_called():
    model = Model(first=nn.Linear(3, 3, bias=False), second=nn.Linear(3, 3, bias=False))
    model["second"].weight = model["first"].weight
    model = Model(**model)
    calls = [model.call("linear", value(2, 3), path, "weight") for path in ("second", "first")]
    assert model.recover(*calls) == [("Linear", "second"), ("Linear", "first")]


def test_weights_of_two_modules_make_no_module():
    model = Model(first=nn.Linear(3, 3), second=nn.Linear(3, 3))
    call = node("linear", input=value(2, 3), weight=model.value_of["first.weight"], bias=model.value_of["second.bias"])
    assert model.recover(call) == [("linear", None)]


def test_a_call_that_leaves_out_the_modules_bias_stays_a_function():
    model = Model(fc=nn.Linear(3, 3))
    assert model.recover(model.call("linear", value(2, 3), "fc", "weight")) == [("linear", "fc")]


def test_a_computed_weight_stays_a_function_but_takes_the_name():
    model = Model(fc=nn.Linear(3, 3, bias=False))
    turned = node("t", input=model.value_of["fc.weight"], scopes=model.inside("fc"))
    product = node("linear", input=value(2, 3), weight=out(turned), scopes=model.inside("fc"))
    after = node("relu", input=out(product), scopes=model.inside("fc"))
    assert model.recover(turned, product, after) == [("t", None), ("linear", "fc"), ("relu", None)]


def test_a_function_without_weights_takes_the_class_only_of_its_own_module():
    model = Model(act=nn.ReLU(), other=nn.Tanh(), outer=nn.Sequential(nn.ReLU()))
    calls = [node("relu", input=value(3), scopes=model.inside(path)) for path in model]
    assert model.recover(*calls) == [("ReLU", "act"), ("relu", "other"), ("relu", None)]


def test_a_tensor_is_declared_once_and_before_the_whole_call_that_reads_it():
    model = Model(block=nn.Identity())
    offset, gamma, unread = value(3), value(3), value(3)
    stored = {
        offset: StoredKeys(("offset",), False),
        gamma: StoredKeys(("block.gamma",), True),
        unread: StoredKeys(("unread",), True),
    }
    scopes = model.inside("block")
    relu = node("relu", input=value(3), scopes=scopes)
    scale = node("mul", input=out(relu), other=gamma, scopes=scopes)
    shift = node("add", input=out(scale), other=offset, scopes=scopes)
    nodes = declare_stored_tensors([relu, scale, shift], [out(shift), offset], stored)
    assert [(declared.type, declared.name, declared.scopes) for declared in nodes] == [
        ("Buffer", "offset", ()),
        ("relu", None, scopes),
        ("Parameter", "block.gamma", scopes),
        ("mul", None, scopes),
        ("add", None, scopes),
    ]


def test_a_tensor_that_is_only_returned_is_declared():
    table = value(3)
    (declared,) = declare_stored_tensors([], [table], {table: StoredKeys(("a.table",), False)})
    assert (declared.type, declared.keys, declared.outputs) == ("Buffer", ["a.table"], [table])
