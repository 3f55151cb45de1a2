"""Caches, modules made on the way, weights written anew, and writes through views."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers.control_checks import follows
from helpers.conversion_checks import Net, assert_same, converted, function, keras_outputs, randomized, torch_outputs
from torch import nn

import transplant

ROWS = [torch.randn(2, 6), torch.randn(3, 10)]


@functools.lru_cache
def table(length):
    return torch.linspace(0, 3, length).sin()


def cached_by_size(m, x):
    key = tuple(x.shape[1:])
    if key not in m.tables:
        m.tables[key] = torch.arange(x.size(1)).cos()
    return x + m.tables[key]


def test_tables(tmp_path):
    follows(tmp_path, function(lambda x: x + table(x.shape[1])), *ROWS, shapes=[("n", "t")])
    model = Net(cached_by_size)
    model.tables = {(4,): torch.arange(4).cos()}
    follows(tmp_path, model, *ROWS, torch.randn(1, 4), shapes=[("n", "t")])


def test_modules_made_in_forward(tmp_path):
    model = function(lambda x: nn.Softmax(1)(nn.Unflatten(1, (2, x.shape[1] // 2))(x)).sum(2))
    follows(tmp_path, model, *ROWS, shapes=[("n", "t")])


def masked(m, x):
    m.conv.weight.data *= m.mask
    return m.conv(x)


def fused(m, x):
    m.conv.weight.data = m.wide.weight.data + F.pad(m.point.weight.detach(), (1, 1, 1, 1))
    return m.conv(x)


def clamped(m, x):
    with torch.no_grad():
        m.conv.weight.clamp_(-0.1, 0.1)
    return m.conv(x)


@pytest.mark.parametrize("run", [masked, fused, clamped])
def test_weights_that_are_written_on_every_call(run):
    layers = {"conv": nn.Conv2d(2, 3, 3), "wide": nn.Conv2d(2, 3, 3), "point": nn.Conv2d(2, 3, 1)}
    model, x = Net(run, mask=(torch.rand(3, 3) > 0.5).float(), **layers), torch.randn(2, 2, 5, 7)
    before = copy.deepcopy(model.state_dict())
    result = transplant.convert(model, (x,))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_same(keras_outputs(result, [x]), torch_outputs(model, [x]))


def test_a_batch_norm_that_only_writes_its_statistics():
    converted(
        Net(lambda m, x: F.batch_norm(x, m.mean, m.var, training=True), mean=torch.ones(6), var=torch.ones(6)), ROWS[0]
    )


def through_views(x):
    y = x.clone()
    early, parts = y[:, 1], y.unbind(1)
    y.t()[2].mul_(3)
    y.view(-1)[:4] = -1
    parts[4].relu_()
    y[None].permute(2, 0, 1)[1:3, 0, 0] += 7
    return y, early + 1, parts[2]


def test_writes_through_views():
    converted(function(through_views), ROWS[0], shapes=[None])


@pytest.mark.parametrize(
    "write", [lambda x, out: torch.arange(1, 7, out=out), lambda x, out: torch.cat([x[0, :2], x[1, :4]], out=out)]
)
def test_a_write_to_out_keeps_the_dtype_and_reaches_earlier_views(write):
    def run(x):
        out = x.new_zeros(6)
        early = out[2:]
        write(x, out)
        return out, early * x[0, 0]

    result = converted(function(run), torch.randn(3, 5), shapes=[None])
    assert [y.dtype for y in result.model.outputs] == ["float32", "float32"]


def test_a_sparse_product():
    edges = torch.tensor([[0, 1, 1, 1], [1, 0, 1, 1]])
    converted(
        function(lambda x: torch.sparse.mm(torch.sparse_coo_tensor(edges, x[0, :4], (2, 2)), x)), ROWS[0], shapes=[None]
    )


ROPES = {
    "llama": {"rope_type": "dynamic", "factor": 2.0},
    "phi3": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [3.0] * 4,
        "original_max_position_embeddings": 8,
    },
}


def with_rotary_tables(name):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    longest = (
        {"max_position_embeddings": 8}
        if name == "llama"
        else {"max_position_embeddings": 32, "original_max_position_embeddings": 8}
    )
    config = transformers.AutoConfig.for_model(
        name,
        vocab_size=20,
        pad_token_id=0,
        initializer_range=0.3,
        rope_parameters=ROPES[name] | {"rope_theta": 100.0},
        **sizes,
        **longest,
    )
    return Net(
        lambda m, ids: m.net(ids, use_cache=False)[0], net=randomized(transformers.AutoModel.from_config(config))
    )


def test_rotary_tables_that_switch_with_the_length():
    model = with_rotary_tables("phi3")
    result = transplant.convert(model, (torch.randint(20, (2, 5)),), [("n", "t")])
    for ids in (torch.randint(20, (1, 13)), torch.randint(20, (3, 7))):
        assert_same(keras_outputs(result, [ids]), torch_outputs(copy.deepcopy(model), [ids]))


@pytest.mark.slow
def test_rotary_tables_that_remember_the_longest_input_are_state():
    model = with_rotary_tables("llama")
    result = transplant.convert(model, (torch.randint(20, (2, 5)),), [("n", "t")])
    state = list(result.state.values())
    for shape in ((1, 13), (2, 10), (3, 7), (2, 10)):  # The second call uses the first one's table.
        ids = torch.randint(20, shape)
        y, *state = keras_outputs(result, [ids, *map(torch.tensor, state)])
        assert_same([y], torch_outputs(model, [ids]))


def test_a_scaled_size_is_cut_towards_zero(tmp_path):
    model = function(lambda x: x + int((x.shape[1] - 10) * 0.5))
    follows(tmp_path, model, torch.randn(2, 15), torch.randn(3, 7), shapes=[("n", "t")])


def test_a_whole_power_of_a_size(tmp_path):
    model = function(lambda x: F.pad(x, (0, 2 ** x.shape[0])))
    follows(tmp_path, model, *ROWS, shapes=[("n", "t")])


def test_a_module_moved_to_where_it_is():
    model = Net(lambda m, x: m.fc.to(x.device).to(x.dtype)(x), fc=nn.Linear(6, 3))
    converted(model, ROWS[0], on=[torch.randn(5, 6)])
