"""Spoils one weight, argument or layer at a time. Wherever that shows in PyTorch, the check must fail."""

import copy
import functools

import numpy as np
import pytest
import torch
from helpers.conversion_checks import Net, randomized
from torch import nn

import transplant
from transplant.parity.comparison.exact import ExactComparator
from transplant.parity.references.torch_reference import TorchReference
from transplant.reference.torch_forms import from_numpy

SHOWS = 1e-3  # of a part's own largest magnitude


def detector():
    def run(m, x):
        y = m.body(x)
        return m.boxes(y).sigmoid() * 640, m.scores(y).sigmoid()

    body = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.LeakyReLU(0.1), nn.AvgPool2d(3, 1, 1))
    parts = {"body": body, "boxes": nn.Conv2d(8, 4, 1), "scores": nn.Conv2d(8, 3, 1)}
    return Net(run, **parts), (2, 3, 7, 9), lambda boxes, scores: torch.cat([boxes, scores], 1)


def one_box():
    parts = {"body": nn.Sequential(nn.Linear(7, 9), nn.ELU()), "box": nn.Linear(9, 4), "score": nn.Linear(9, 1)}
    model = Net(lambda m, x: (m.box(y := m.body(x)).sigmoid() * 640, m.score(y).sigmoid()), **parts)
    return model, (1, 7), lambda box, score: torch.cat([box, score], 1)


def interleaved():
    parts = {
        "body": nn.Sequential(nn.Conv1d(3, 6, 3), nn.SiLU()),
        "big": nn.Conv1d(6, 3, 1),
        "small": nn.Conv1d(6, 1, 1),
    }
    model = Net(lambda m, x: (m.big(y := m.body(x)) * 1e3, m.small(y) * 1e-2), **parts)
    return model, (2, 3, 31), lambda big, small: torch.cat([big, small], 1).transpose(1, 2).flatten()


def masked_logits():
    net = nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12), nn.GELU(), nn.Linear(12, 9))
    return Net(lambda m, x: (m.net(x),), net=net), (1, 6), lambda y: torch.cat([y, torch.full_like(y[:, :1], -1e9)], 1)


def masked_attention():
    def run(m, x):
        y = m.norm(m.rnn(x)[0])
        return (m.query(y) @ m.key(y).mT,)

    parts = {
        "rnn": nn.GRU(4, 6, batch_first=True),
        "norm": nn.GroupNorm(1, 9),
        "query": nn.Linear(6, 5),
        "key": nn.Linear(6, 5),
    }
    return Net(run, **parts), (2, 9, 4), lambda y: torch.cat([y, torch.full_like(y, -1e4)], 1).roll(3, 1).mT.flatten(1)


def spoilings(model):
    """Each is a label, and what spoils a copy of the model."""

    def weight(key, change, twin):
        tensor = twin.state_dict()[key]
        tensor.copy_(change(tensor.clone()))

    def one_number(tensor):
        tensor.view(-1)[torch.randint(tensor.numel(), ())] += 0.05
        return tensor

    changes = {
        "one number": one_number,
        "scaled": lambda w: w * 1.02,
        "flipped": lambda w: w.flip(-1),
        "zeros": torch.zeros_like,
    }
    for key, tensor in model.state_dict().items():
        for label, change in changes.items() if tensor.is_floating_point() else ():
            yield f"{key} {label}", functools.partial(weight, key, change)
    wrong = {
        "eps": 1e-2,
        "negative_slope": 0.11,
        "alpha": 0.95,
        "approximate": "tanh",
        "count_include_pad": False,
        "padding_mode": "replicate",
    }
    for path, module in model.named_modules():
        for name, value in wrong.items():
            if hasattr(module, name):
                yield (
                    f"{path} {name}",
                    lambda twin, path=path, pair=(name, value): setattr(twin.get_submodule(path), *pair),
                )
        if type(module).__module__.endswith(("activation", "normalization", "batchnorm", "pooling")):
            for other in (nn.Identity, nn.ReLU, nn.Hardswish):
                yield (
                    f"{path} as {other.__name__}",
                    lambda twin, path=path, other=other: twin.set_submodule(path, other()),
                )


@torch.no_grad()
def passes(validator, model, join):
    """Whether the check takes this model for the converted one."""
    build = validator.build

    def runner(arrays):
        y = join(*model(from_numpy(arrays[0].transpose(np.argsort(build.input_axes[0])))))
        return [y.numpy().transpose(build.output_axes[0])]

    reference = TorchReference(validator.plan.ground_truth, build)
    comparator = ExactComparator("spoiled", runner, reference)
    comparator.compare(reference.samples)
    return not comparator.result.failed_sample


@torch.no_grad()
def test_no_spoiled_model_passes(capsys):
    torch.manual_seed(0)
    tried, passed = 0, []
    for make in (detector, one_box, interleaved, masked_logits, masked_attention):
        model, shape, join = make()
        model, x = randomized(model), torch.randn(shape)
        validator = transplant.convert(Net(lambda m, x, join=join: join(*m.model(x)), model=model), (x,))._validator
        assert passes(validator, model, join)
        for label, spoil in spoilings(model):
            spoil(twin := copy.deepcopy(model))
            if any((a - b).abs().max() > SHOWS * a.abs().max() for a, b in zip(model(x), twin(x), strict=True)):
                tried += 1
                passed += [f"{make.__name__}: {label}"] * passes(validator, twin, join)
    with capsys.disabled():
        print(f"\nFault injection: {len(passed)} of {tried} spoiled models passed.")
    assert not passed
    assert tried > 150


def test_a_spoiled_keras_model_is_not_saved(tmp_path):
    model, shape, join = detector()
    result = transplant.convert(Net(lambda m, x: join(*m.model(x)), model=randomized(model)), (torch.randn(shape),))
    result.model.get_layer("model.scores").bias.assign_add([0.0, 0.01, 0.0])
    with pytest.raises(transplant.ParityError) as caught:
        result.save(tmp_path / "model.keras")
    assert caught.value.report.first_differing == "model.scores"


@pytest.mark.parametrize(
    "run",
    [
        lambda y: (y * 8).softmax(1),
        lambda y: nn.functional.gelu(y - torch.arange(40) / 5),
        lambda y: nn.functional.softplus(y * 4 - torch.arange(40)),
        lambda y: (y * 8).log_softmax(1),
        lambda y: torch.cat([(y[:, :20] + 640) - (y[:, 20:] + 640), y.sigmoid() * 640, y.tanh() + 1], 1),
        lambda y: (y - 2).relu(),
    ],
)
def test_rounding_in_small_values_is_no_failure(run, tmp_path):
    torch.manual_seed(0)
    model = Net(lambda m, x: run(m.fc(x) * 2), fc=nn.Linear(300, 40))
    result = transplant.convert(model, (torch.randn(33, 300),))
    result.save(tmp_path / "model.tflite", tmp_path / "saved")
    assert result.report.passed
