"""Every name in the registry, on its entry's `sample`: typed in a spec, captured, and read back from YAML."""

import pytest
import torch
from helpers.conversion_checks import assert_same, from_yaml, keras_outputs, torch_outputs
from helpers.entry_samples import FORMS, Length, model_of

import transplant
from transplant._support.trees import leaves, map_leaves
from transplant.export.noise_injection import injected_noise
from transplant.reference import torch_forms
from transplant.reference.draws import NoiseInjection
from transplant.spec.model import Input, Layer, Output, Spec
from transplant.spec.parse import parse_spec


def typed_spec(form, given, tensors, count):
    names = {id(tensor): f"x{index}" for index, tensor in enumerate(tensors)}
    inputs = {
        names[id(it)]: Input(list(it.shape), list(it.shape), torch_forms.dtype_name(it.dtype), _range(it))
        for it in tensors
    }
    if any(leaves(given, Length)):
        inputs["x0"].shape = ["batch", *inputs["x0"].shape[1:]]
    arguments = map_leaves(map_leaves(given, Length, lambda _: "batch"), torch.Tensor, lambda it: names[id(it)])
    outputs = [f"y{index}" for index in range(count)]
    return Spec(
        inputs, [Layer(form.name, "layer", arguments, outputs=outputs)], {name: Output(name) for name in outputs}
    )


def _range(tensor):
    if tensor.is_complex() or not tensor.isfinite().all():
        return None
    return [it + 0 for it in (tensor.min().item(), tensor.max().item())]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
@injected_noise()
def test_entry(form, tmp_path):
    given, tensors, model = model_of(form)
    with NoiseInjection():
        expected = torch_outputs(model, tensors)
    text = typed_spec(form, given, tensors, len(expected)).to_yaml()
    assert_same(keras_outputs(from_yaml(text, model, tmp_path), tensors), expected)
    if form.name == "is_positive_definite":  # Capture writes it for a `try` around `cholesky`, and no model calls it.
        return

    captured = transplant.convert(model, tuple(tensors), shapes=[None] * len(tensors))
    assert_same(keras_outputs(captured, tensors), expected)
    assert parse_spec(captured.spec.to_yaml()).to_yaml() == captured.spec.to_yaml()
    if form.name == "require":  # a spec does not say which bools to draw
        return
    assert_same(keras_outputs(from_yaml(captured.spec.to_yaml(), model, tmp_path), tensors), expected)
