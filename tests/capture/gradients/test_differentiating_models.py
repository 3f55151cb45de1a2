"""Models that run autograd inside `forward`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.control_checks import lite_outputs
from helpers.conversion_checks import Net, assert_same, function, keras_outputs, randomized
from torch import nn

import transplant
from transplant.errors import UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore")


def follows_with_gradients(folder, model, *calls, shapes=None):
    """Converts on the first call, and compares the Keras model and the .tflite with PyTorch outside `no_grad`."""
    calls = [call if isinstance(call, tuple) else (call,) for call in calls]
    result = transplant.convert(randomized(model), calls[0], shapes)
    assert "first axis is fixed" not in str(result.report)
    assert all(weight.grad is None for weight in model.parameters())
    result.save(folder / "model.tflite")
    for call in calls:
        expected = [y.detach().numpy() for y in model(*(x.clone() for x in call))]
        assert_same(keras_outputs(result, call), expected)
        assert_same(lite_outputs(result, folder / "model.tflite", call), expected)
    return result


def test_forces_from_an_energy(tmp_path):
    def run(m, positions, edges):
        positions.requires_grad_(True)
        distances = (positions[edges[0]] - positions.index_select(0, edges[1]) + 0.1).norm(dim=-1, keepdim=True)
        atoms = positions.new_zeros(positions.shape[0], 6).index_add_(0, edges[0], m.pair(distances))
        energy = m.atom(atoms).sum()
        (slope,) = torch.autograd.grad(energy, positions, torch.full_like(energy, -1), create_graph=True)
        return energy, slope

    def molecule(atoms, edges):
        return torch.randn(atoms, 3), torch.randint(atoms, (2, edges))

    model = Net(
        run,
        pair=nn.Sequential(nn.Linear(1, 6), nn.SiLU()),
        atom=nn.Sequential(nn.LayerNorm(6), nn.Softplus(), nn.Linear(6, 1)),
    )
    follows_with_gradients(tmp_path, model, molecule(5, 9), molecule(7, 4), shapes=[("atoms", 3), (2, "edges")])


class GradCAM(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh())
        self.head = nn.Sequential(
            *(nn.Conv2d(4, 6, 3, stride=2, padding=1), nn.BatchNorm2d(6), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3)),
        )

    def forward(self, x):
        features = self.stem(x)
        features.register_hook(lambda gradient: setattr(self, "gradient", gradient))
        scores = self.head(features)
        self.zero_grad()
        scores.amax(1).sum().backward()
        return scores, (self.gradient.mean((2, 3), keepdim=True) * features).sum(1)


def test_grad_cam_with_a_hook(tmp_path):
    follows_with_gradients(tmp_path, GradCAM(), torch.randn(2, 3, 9, 8), torch.randn(2, 3, 9, 8), shapes=[None])


@pytest.mark.slow
def test_grad_cam_at_free_sizes(tmp_path):
    calls = torch.randn(2, 3, 13, 12), torch.randn(1, 3, 10, 17)
    follows_with_gradients(tmp_path, GradCAM(), *calls, shapes=[("n", 3, "h", "w")])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_second_derivatives_and_a_custom_backward_before_a_branch(tmp_path):
    def run(m, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            (first,) = torch.autograd.grad(m.fc(x).sin().sum(), x, create_graph=True)
            (first.square().sum() + Reversed.apply(x).sum() + (x.detach() * x).sum()).backward()
        if x.mean() > 0:
            return first.detach(), x.grad
        return x.grad, first.detach()

    follows_with_gradients(tmp_path, Net(run, fc=nn.Linear(3, 4)), torch.rand(2, 3), -torch.rand(5, 3))


def test_function_transforms(tmp_path):
    def run(m, x):
        def field(point):
            return m.fc(point).tanh()

        slope = torch.func.grad(lambda points: field(points).sum())(x)
        return slope, torch.vmap(torch.func.jacrev(field))(x)

    follows_with_gradients(tmp_path, Net(run, fc=nn.Linear(3, 4)), torch.randn(2, 3), torch.randn(5, 3))


@pytest.mark.slow
def test_forward_mode_at_fixed_sizes(tmp_path):
    model = Net(lambda m, x: torch.func.jvp(lambda x: m.fc(x).tanh(), (x,), (x.cos(),)), fc=nn.Linear(3, 4))
    follows_with_gradients(tmp_path, model, torch.randn(2, 3), torch.randn(2, 3), shapes=[None])


def test_fine_tuning_goes_through_the_backward_pass():
    import tensorflow as tf

    def run(m, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(m.fc(x).tanh().sum(), x, create_graph=True)[0]

    model, x = Net(run, fc=nn.Linear(3, 4, bias=False)), torch.randn(2, 3)
    converted = transplant.convert(model, (x,)).model
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(converted(x.numpy()) ** 2)
    (gradient,) = tape.gradient(loss, converted.trainable_weights)
    (expected,) = torch.autograd.grad(model(x).square().sum(), model.fc.weight)
    np.testing.assert_allclose(np.sort(gradient, None), np.sort(expected.numpy(), None), atol=1e-5)


def through_a_branch(m, x):
    x = x.detach().requires_grad_()
    y = m.fc(x).sin() if x.sum() > 0 else m.fc(x.cos())
    return torch.autograd.grad(y.sum() + x.sum(), x)


def of_a_parameter(m, x):
    m.fc(x).sum().backward()
    return m.fc.weight.grad


def inside_a_branch(m, x):
    x = x.detach().requires_grad_()
    (x * x).sum().backward()
    if x.sum() > 0:
        m.fc(x).sum().backward()
    return x.grad


def with_a_hook_before_separate_paths(m, x):
    def gradient_and_function():
        hidden, stored = m.fc(x), []
        hidden.register_hook(stored.append)
        hidden.sin().sum().backward()
        return stored[0], torch.sin if x.sum() > 0 else torch.cos

    gradient, then = gradient_and_function()
    return then(gradient)


REFUSED = {
    through_a_branch: "through a branch",
    of_a_parameter: "call to call",
    inside_a_branch: "inside a branch",
    with_a_hook_before_separate_paths: "with hooks",
}


@pytest.mark.parametrize(("run", "message"), REFUSED.items())
def test_refusals(run, message):
    with pytest.raises(UnsupportedError, match=message):
        transplant.convert(Net(run, fc=nn.Linear(3, 4)), (torch.randn(2, 3),), [None])


def with_a_written_view(x):
    y = x * 2
    y[:, 1] *= 3
    y[:, 2:] = x[:, :2].sin()
    return y


LAYERS = {
    "transposed": lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
    "grouped": lambda: nn.Conv2d(4, 4, (3, 2), stride=(2, 3), padding=(2, 0), groups=4),
    "dilated": lambda: nn.Conv2d(4, 2, 3, dilation=2, padding=1, padding_mode="reflect"),
    "avg_pool": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive": lambda: nn.Sequential(nn.AdaptiveAvgPool2d((5, 4)), nn.AdaptiveMaxPool2d(2)),
    "bilinear": lambda: nn.Upsample(scale_factor=2, mode="bilinear"),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "bicubic": lambda: nn.Upsample(size=(5, 12), mode="bicubic"),
    "norms": lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.GELU(), nn.InstanceNorm2d(4, affine=True), nn.Softmax(1)),
    "activations": lambda: nn.Sequential(nn.PReLU(4), nn.Hardswish(), nn.ELU(), nn.Mish(), nn.LogSigmoid(), nn.GLU(1)),
    "slices": lambda: function(lambda x: torch.cat([x[:, 1, 1:], F.pad(x[:, 0, :, :-1], (1, 0)).cumsum(1)], 1)),
    "grid_sample": lambda: function(lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1).tanh())),
    "written_view": lambda: function(with_a_written_view),
    "distances": lambda: function(lambda x: torch.cdist(x.flatten(2), x.flatten(2).cos(), 3)),
    "attention": lambda: Net(
        lambda m, x: m.encoder(x.flatten(2).mT), encoder=nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    ),
    "lstm": lambda: Net(lambda m, x: m.lstm(x.mean((2, 3))[..., None])[0], lstm=nn.LSTM(1, 3, batch_first=True)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_the_gradient_through_a_layer_at_free_sizes(name, tmp_path):
    def run(m, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(m.layer(x).sin().sum(), x)

    calls = torch.randn(2, 4, 9, 11), torch.randn(3, 4, 12, 7)
    follows_with_gradients(tmp_path, Net(run, layer=LAYERS[name]()), *calls, shapes=[("n", 4, "h", "w")])


def test_backward_in_a_model_whose_parameters_have_gradients_already():
    def saliency(m, x):
        x = x.clone().requires_grad_()
        m.fc(x).tanh().sum().backward()
        return x.grad

    model, x = Net(saliency, fc=nn.Linear(5, 3)).eval(), torch.randn(3, 5)
    expected = model(x)
    before = model.fc.weight.grad.clone()
    result = transplant.convert(model, (torch.randn(2, 5),), [("batch", 5)])
    assert_same(keras_outputs(result, [x]), [expected.numpy()])
    assert torch.equal(model.fc.weight.grad, before)
