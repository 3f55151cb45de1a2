"""Modules as people write and wrap them."""

import copy
import dataclasses

import keras
import pytest
import torch
import transformers
from helpers.conversion_checks import (
    Net,
    assert_same,
    converted,
    from_own_spec,
    function,
    keras_outputs,
    randomized,
    torch_outputs,
)
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, parametrize, prune
from torchvision.ops import StochasticDepth

import transplant
from transplant.spec.parse import parse_spec, read_spec


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(2, 4, 7, 10)


def conv(**options):
    return nn.Conv2d(4, 4, 3, padding=1, **options)


@dataclasses.dataclass
class Prediction:
    boxes: torch.Tensor
    scores: list


class Keywords(nn.Module):
    def forward(self, image, pair, *, scale, extras=None):
        return {"sum": image + pair[0] * scale, "rest": Prediction(pair[1] - extras["bias"], [image * 2, None])}


def test_nested_and_keyword_inputs_and_named_outputs(x):
    a, b, c = (torch.randn_like(x) for _ in range(3))
    result = transplant.convert(Keywords(), (x, (a, b)), example_kwargs={"scale": 3, "extras": {"bias": c}})
    assert [it.name for it in result.model.inputs] == ["image", "pair_0", "pair_1", "extras_bias"]
    assert result.model.output_names == ["sum", "rest_boxes", "rest_scores_0"]
    assert_same(keras_outputs(result, [x, a, b, c]), [it.numpy() for it in (x + a * 3, b - c, x * 2)])


def test_hugging_face_outputs_and_tied_weights(tmp_path):
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (3, 9))
    result = transplant.convert(model, {"input_ids": ids[:2, :5]}, shapes=[("batch", "length")])
    assert result.model.output_names == ["logits"]
    assert "DynamicCache" in str(result.report)
    assert result.model.count_params() == sum(it.numel() for it in model.parameters())
    expected = [model(ids).logits.detach().numpy()]
    assert_same(keras_outputs(result, [ids]), expected)
    assert_same(keras_outputs(from_own_spec(result, model, tmp_path), [ids]), expected)


class Doubled(nn.Module):
    def forward(self, weight):
        return weight + weight.flip(0)


def with_own_parametrization(layer):
    return parametrize.register_parametrization(layer, "weight", Doubled())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        with_own_parametrization,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        nn.DataParallel,
        torch.compile,
    ],
)
def test_wrappers_come_out_right_and_the_module_is_untouched(wrap, x, tmp_path):
    layer = conv()
    model = randomized(nn.Sequential(wrap(layer), nn.BatchNorm2d(4), nn.Dropout())).train()
    before, kind = copy.deepcopy(model.state_dict()), type(layer)
    result = transplant.convert(model, (x,))
    assert all(module.training for module in model.modules())
    assert type(layer) is kind
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with torch.compiler.set_stance("force_eager"):
        expected = torch_outputs(model.eval(), [x])
    assert_same(keras_outputs(result, [x]), expected)
    assert_same(keras_outputs(from_own_spec(result, model, tmp_path), [x]), expected)


def test_the_users_keras_settings_change_nothing(x):
    keras.config.set_image_data_format("channels_first")
    keras.config.set_dtype_policy("mixed_float16")
    try:
        layers = conv(stride=2), nn.Dropout2d(), nn.Upsample(scale_factor=2), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
        converted(nn.Sequential(*layers).eval(), x)
    finally:
        keras.config.set_image_data_format("channels_last")
        keras.config.set_dtype_policy("float32")


def test_a_half_precision_model_is_converted_in_float32(x):
    model = conv().half()
    result = transplant.convert(model, (x.half(),))
    assert model.weight.dtype == torch.half
    assert "float16" in str(result.report)
    assert_same(keras_outputs(result, [x]), torch_outputs(model.float(), [x]))


def write_through_view(m, x):
    y = m.drop(m.conv(x)) * 2
    row = y[:, 1]
    y.relu_()
    row += 1
    y[:, :2, ::3] = x[:, 2:, ::3]
    return y, row


def write_input(m, x):
    x.mul_(2)
    return m.drop(m.conv(x)) + x


def write_wider(m, x):
    y = m.drop(m.conv(x)).clone()
    y += x.double()
    return y


@pytest.mark.parametrize("run", [write_through_view, write_input, write_wider])
def test_in_place_writes(run, x):
    kept = x.clone()
    result = converted(Net(run, conv=conv(), drop=nn.Dropout(0.25)).eval(), x)
    assert torch.equal(x, kept)
    assert result.model.get_layer("drop").rate == 0.25


def test_the_spec_keeps_what_fine_tuning_needs(x):
    model = nn.Sequential(conv(), nn.Dropout2d(0.2), conv(), StochasticDepth(0.3, "row"), conv())
    model[0].requires_grad_(False)
    model[2].bias.requires_grad_(False)
    result = transplant.convert(model, (x,))
    assert [(it.type, it.arguments.get("p")) for it in result.spec.layers if "p" in it.arguments] == [
        ("Dropout2d", 0.2),
        ("StochasticDepth", 0.3),
    ]
    assert result.spec.frozen == ["0.*", "2.bias"]
    assert sum(it.numpy().size for it in result.model.trainable_weights) == 2 * 144 + 4


def test_unused_inputs_and_weights_and_constant_outputs(x, tmp_path):
    model = Net(lambda m, x, unused: (x, torch.arange(3), m.token), spare=conv(), token=nn.Parameter(torch.randn(5)))
    result = converted(model, x, x + 1)
    result.save(tmp_path / "model.keras", tmp_path / "model.h5")
    assert result.spec.ignore == ["spare.*"]
    assert "does not depend on the inputs" in str(result.report)


def test_large_constants_go_beside_the_spec(x, tmp_path):
    model = Net(lambda m, x: x * m.table + m.small)
    model.table, model.small = torch.randn(7, 10), torch.tensor([0.1])
    result = converted(model, x)
    result.spec.save(tmp_path / "config.yaml")
    torch.save({}, tmp_path / "model.pth")
    assert len((tmp_path / "config.yaml").read_text()) < 500
    assert read_spec(tmp_path / "config.yaml").inputs == result.spec.inputs
    again = transplant.convert_checkpoint(tmp_path / "model.pth", tmp_path / "config.yaml")
    assert_same(keras_outputs(again, [x]), torch_outputs(model, [x]))


class Residual(nn.Module):
    def __init__(self, dilation):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 3, padding=dilation, dilation=dilation), nn.BatchNorm2d(4)
        self.scale = nn.Parameter(torch.randn(4, 1, 1))

    def forward(self, x):
        return x + self.bn(self.conv(x)).relu() * self.scale


def test_repeated_submodules_fold_into_blocks(x, tmp_path):
    model = randomized(nn.Sequential(*map(Residual, (1, 1, 1, 2))))
    result = converted(model, x)
    assert list(result.spec.blocks) == ["Residual"]
    assert [(it.name, it.repeat, it.arguments) for it in result.spec.layers] == [
        ("$i", 3, {}),
        ("3", None, {"padding": 2, "dilation": 2}),
    ]
    assert parse_spec(result.spec.to_yaml()) == result.spec
    assert from_own_spec(result, model, tmp_path).model.get_config() == result.model.get_config()


@pytest.mark.parametrize("name", ["<script>", 'say "hi"\n', "$cost", "a b", "previous", "inputs_0", "é"])
def test_odd_module_names(name, x, tmp_path):
    model = Net(lambda m, x: (y := getattr(m, name)(x)) + y.tanh() * x, **{name: conv()})
    assert_same(keras_outputs(from_own_spec(converted(model, x), model, tmp_path), [x]), torch_outputs(model, [x]))


FREE = [("batch", 4, "height", "width")]


@pytest.mark.parametrize(
    "run",
    [
        lambda x: functional.avg_pool2d(x, x.shape[2:]).view(x.size(0), -1),
        lambda x: functional.max_pool2d(x, (x.shape[2], 1)),
        lambda x: functional.avg_pool2d(x, x.shape[2] // 3, (2,)).flatten(1),
        lambda x: functional.interpolate(x, size=(int(x.shape[2] * 0.6 + 1), int(x.shape[3] / 2) + 1)).view(len(x), -1),
        lambda x: torch.cat(x.chunk(2, 2)[::-1], 2) / float(x.shape[3]),
        lambda x: functional.pad(x, (0, -x.shape[3] % 4, 0, -x.shape[2] % 4)),
        lambda x: functional.interpolate(x, scale_factor=0.7, mode="bilinear", recompute_scale_factor=True),
        lambda x: x[:, :, x.shape[2] // 3 :, :5] / x.shape[3],
        lambda x: x.flatten(2).transpose(1, 2).softmax(1).transpose(1, 2).view(x.shape),
        lambda x: x.transpose(2, 3).reshape(x.shape),
        lambda x: x + torch.arange(x.shape[3]) * x.shape[2] ** -0.5,
    ],
)
def test_sizes_stay_symbolic(run, x):
    converted(function(run), x[:1, :, :7, :7], shapes=FREE, on=[torch.randn(3, 4, 13, 6)])


def test_transposed_convolution_to_an_output_size(x):
    up = nn.ConvTranspose2d(4, 2, 3, 2, 1)
    model = Net(lambda m, x: m.up(m.down(x), output_size=x.shape[2:]), down=conv(stride=2), up=up)
    result = converted(model, x, shapes=FREE, on=[torch.randn(1, 4, 8, 9)])
    assert type(result.model.get_layer("up")).__name__ == "Conv2DTranspose"
