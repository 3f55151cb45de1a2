"""Python that the example does not run. Each model is compared with PyTorch far from its example."""

import contextlib
import logging
import math
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers.control_checks import count_of, follows
from helpers.conversion_checks import Net, assert_same, converted, function, keras_outputs, randomized, torch_outputs
from torch import nn
from torch.compiler import is_compiling

import transplant
from transplant.layers import If

GENERATOR = torch.Generator().manual_seed(0)
LENGTHS = [torch.randn(2, length, generator=GENERATOR) for length in (9, 1, 3, 41, 300, 1030)]
X = torch.randn(3, 5, generator=GENERATOR)
VALUES = (X, X + 5, -X.abs(), X[:1] * 400, X * 0)


def padded_to_a_minimum(x):
    if x.shape[1] < 32:
        x = F.pad(x, (32 - x.shape[1], 0))
    return x.cumsum(1)


def nested_thresholds(x):
    if x.shape[1] > 100:  # noqa: SIM102
        if x.shape[1] % 7 == 1:
            return x * 2
    return x + 1


def logs_its_sizes(x):
    logging.getLogger(__name__).info("%d items: %s" % (x.shape[1], x.shape))  # noqa: UP031
    message = f"length {x.shape[1]}"
    logging.getLogger(__name__).debug(message)
    return x * 2


def cropped_from_the_end(x):
    pad = -x.shape[1] % 4
    if pad:
        x = F.pad(x, (0, pad), value=1.0)
    x = x.flip(1).cumsum(1).flip(1)
    return x[:, :-pad] if pad else x


SIZES = {
    "cropped_from_the_end": cropped_from_the_end,
    "pooled_when_long": lambda x: F.avg_pool1d(x, x.shape[1] // 256) if x.shape[1] > 256 else x * 1,
    **{case.__name__: case for case in (padded_to_a_minimum, nested_thresholds, logs_its_sizes)},
    "length_of_a_slice": lambda x: x[:, :300].sum(1) / x[:, :300].shape[1] + x[:, -4:].shape[1],
    "length_of_a_table": lambda x: x.sum(1) / torch.arange(20.0)[: x.shape[1]].shape[0],
    "slice_before_a_branch": lambda x: x * 2 if x[:, : x.shape[1] // 2 + 6].shape[1] > 256 else -x,
    "step_from_a_size": lambda x: x[:, :: x.shape[1] // 16] if x.shape[1] > 16 else x * 1,
    "one_item_and_a_value": lambda x: x + 9 if x.shape[1] == 1 and x.sum() != 0 else x * 1,
    "logarithm": lambda x: x * math.log(x.shape[1] + 1),
    "float_of_a_size": lambda x: x * 2 if x.shape[1] ** -0.5 > 0.3 else -x,
    "text_of_a_size": lambda x: x * {"len3": 2.0, "len300": 5.0}.get(f"len{x.shape[1]}", 1.0),
    "type_of_a_size": lambda x: (
        x * 3 if isinstance(x.shape[1], int) and type(x.size(1)) is int and x.size(1) > 99 else -x
    ),
    "identity_of_a_truth": lambda x: x * 3 if (x.shape[1] > 99) is True else -x,
}


@pytest.mark.parametrize("name", SIZES)
def test_conditions_on_sizes(name, tmp_path):
    follows(tmp_path, function(SIZES[name]), *LENGTHS, shapes=[(2, "t")])


def padded_and_cropped(x):
    length, pad = x.shape[1], -x.shape[1] % 4
    if pad > 0:
        x = F.pad(x, (0, pad))
    x = x.unflatten(1, (-1, 4)).softmax(2).flatten(1)
    if pad > 0:
        x = x[:, :length].contiguous()
    return x


def attends(x):
    heads = x[:, None, :, None]
    return F.scaled_dot_product_attention(heads, heads, heads, is_causal=x.shape[1] > 1)


@pytest.mark.parametrize("run", [padded_and_cropped, attends])
def test_sides_that_are_provably_equal_need_no_branch(run, tmp_path):
    result = follows(tmp_path, function(run), LENGTHS[0][:, :8], *LENGTHS[:4], shapes=[(2, "t")])
    assert "If" not in result.spec.to_yaml()


def test_a_bound_that_decides_a_condition_is_enforced():
    model = function(lambda x: F.avg_pool1d(x, x.shape[1] // 256) if x.shape[1] > 256 else x * 1)
    result = converted(model, LENGTHS[0], shapes=[(2, "t")], axes={"t": {"max": 200}})
    with pytest.raises(Exception, match="t must be at most 200"):
        keras_outputs(result, [LENGTHS[-1]])


def unless_compiling(x):
    if not is_compiling() and not torch.compiler.is_exporting() and x.abs().max() > 50:
        x = x / x.abs().max()
    return x * 2


def same_tensor_on_one_side(x):
    if x.mean() > 2:
        a = b = x * 2
    else:
        a, b = x * 3, x * 4
    a += 1
    return a + b


def same_list_on_one_side(x):
    first = [x]
    second = first if x.mean() > 2 else [x * 2]
    second[0] = x.sin()
    return first[0] + second[0]


def view_behind_two_conditions(x):
    x = x.clone()
    row = x[0] if len(x) > 2 and x.mean() > 2 else x[0] * 2
    row[-1] *= 2
    return x + row


def array_written_on_one_side(x):
    weights = np.ones(5, "float32")
    if x.mean() < 2:
        weights[0] = 2
    return x * torch.tensor(weights)


def best_or_zero(x):
    try:
        return x[x > 0].max()[None]
    except RuntimeError:
        return x.new_zeros(1)


def three_best(x):
    try:
        return x.topk(3, 0).values.sum(0)
    except RuntimeError:
        return -x.sum(0)


def with_jitter(x):
    try:
        return torch.linalg.cholesky(x[:1] @ x[:1].T)
    except torch.linalg.LinAlgError:
        return torch.linalg.cholesky(x[:1] @ x[:1].T + 0.1)


def looked_up(x):
    try:
        return x[0][x.mean().abs().long()[None] * 2]
    except IndexError:
        return x[0, :1] - 7


def suppressed(x):
    with contextlib.suppress(ValueError, ZeroDivisionError):
        if x.mean() > 10:
            raise ValueError
        x = x * (1 / int((x > 1).sum()))
    return x


def assignment_is_suppressed(x):
    best = x.min() if x.mean() > 1 else x.sum()
    with contextlib.suppress(RuntimeError):
        best = x[x > 3].max()
    return best


def is_nan(x):
    ratio = (x.sum() / x.abs().sum()).item()
    return x + (7 if ratio != ratio else 3 if not ratio > 0 and not ratio <= 0 else max(0.0, ratio))


def logarithm_or_zero(x):
    try:
        return x + math.log(x.sum().item())
    except ValueError:
        return x * 1


def largest_is_written(x):
    a, b = x.sum() * 1, x.mean() + 1
    best = max(a, b)
    best -= 5
    return torch.stack([a, b])


def writes_inside_a_print(x):
    y = x.clone()
    if x.mean() > 2:
        print(y.mul_(3).dtype)
    return y


def counts_its_parts(x):
    count = 0
    for part in x[x[:, 0] > 2].split(2):  # PyTorch splits no rows into one empty part.
        count += 1 + part.sum()
    return x + count


VALUE_CASES = {
    **{
        case.__name__: case for case in (logarithm_or_zero, largest_is_written, writes_inside_a_print, counts_its_parts)
    },
    "identity_of_an_item": lambda x: x * 2 if (x > 9).any().item() is True else -x,
    "grad_mode": lambda x: x * 2 if not torch.is_grad_enabled() and type(x) is torch.Tensor and x.max() > 9 else -x,
    **{case.__name__: case for case in (unless_compiling, same_tensor_on_one_side, same_list_on_one_side, is_nan)},
    **{case.__name__: case for case in (view_behind_two_conditions, array_written_on_one_side, best_or_zero)},
    **{case.__name__: case for case in (three_best, with_jitter, looked_up, suppressed, assignment_is_suppressed)},
    "maximum_of_a_nan": lambda x: x + max(0.0, (x.sum() / x.abs().sum()).item()),
    "key_of_a_dict": lambda x: x * 3 if int(x.mean()) in {4: 0, 5: 0}.keys() else -x,  # noqa: SIM118
    "sorted_set": lambda x: x * sorted(set([int(x.mean()), 3]))[0] + max(set([int(x.max()), 1])),  # noqa: C405
    "size_of_a_set": lambda x: x * len(set((x[0, :3] > 0).long().tolist())),
}


@pytest.mark.parametrize("name", VALUE_CASES)
def test_conditions_on_values(name, tmp_path):
    follows(tmp_path, function(VALUE_CASES[name]), *VALUES)


def test_a_module_that_is_chosen_by_text(tmp_path):
    def run(m, x, task):
        key = str(task.item())
        return m.heads[key](x) if key in m.heads else getattr(m, f"head_{task}", m.heads["3"])(x) + 1

    model = Net(run, heads=nn.ModuleDict({"3": nn.Linear(5, 2)}), head_12=nn.Linear(5, 2))
    follows(tmp_path, model, *((X, torch.tensor(task)) for task in (0, 3, 12, -3)), shapes=[None, None])


@pytest.mark.parametrize(
    ("run", "words"),
    [
        (lambda x: x * len(str(int(x.sum()))), "looks at that text"),
        (lambda x: x * f"{int(x.sum())}".startswith("1"), "looks at that text"),
        (lambda x: x * (hash(int(x.sum())) % 3), "takes the hash"),
        (lambda x: x * next(iter(set([int(x.sum()), 99]))), "order is unknown"),  # noqa: C405
    ],
)
def test_a_number_that_cannot_be_followed_is_refused(run, words):
    with pytest.raises(transplant.UnsupportedError, match=words):
        transplant.convert(function(run), (X,), shapes=[None])


def spiking(x):
    membrane = torch.zeros_like(x[:, 0])
    for t in range(x.shape[1]):
        membrane[membrane > 1] = 0
        membrane = membrane + x[:, t]
    return membrane


def first_iteration_writes_its_start(x):
    total = start = x[:, 0] * 2
    for t in range(x.shape[1]):
        total += x[:, t]
        total = total.tanh()
    return total + start


@pytest.mark.parametrize("run", [spiking, first_iteration_writes_its_start])
def test_writes_in_a_loop(run, tmp_path):
    follows(tmp_path, function(run), *LENGTHS[:4], shapes=[(2, "t")])


def with_inner_functions(x):
    count = 0

    def counted(y):
        nonlocal count
        count += 1
        return y.tanh()

    def summed(y):
        total = y[:, 0]
        for t in range(y.shape[1]):
            total = total * 0.5 + y[:, t]
        return total

    if x.shape[1] > 5:
        x = counted(x)
    return summed(x) * (1 + count)


def test_inner_functions(tmp_path):
    follows(tmp_path, function(with_inner_functions), *LENGTHS[:4], shapes=[(2, "t")])


@pytest.mark.parametrize("goes_on", [lambda t, end: t < end.item(), lambda t, end: end > t])
def test_a_float_that_ends_a_loop_keeps_all_its_bits(goes_on, tmp_path):
    def euler(x, end):
        t = 0.0
        while goes_on(t, end):
            x, t = x + 0.1 * x.tanh(), t + 0.1
        return x

    ends = (0.55, 1.0, 0.3, 2.2, 2.4, -1.0, math.nan)
    follows(tmp_path, function(euler), *((X, torch.tensor(end)) for end in ends), shapes=[None, None])


CALLS_WITH_COUNTS = [(X, torch.tensor(count)) for count in (1, 0, 4, 9)]


def steps_until(end_of):
    def euler(x, count):
        t, end = 0.0, end_of(count)
        while t < end:
            x, t = x + 0.1 * x.tanh(), t + 0.1
        return x / max(1e-3, x.abs().max().item())

    return function(euler)


@pytest.mark.parametrize(
    "end_of", [lambda count: min(1.0, 1 / (count.item() + 1)), lambda count: max(0.1, 0.2 if count > 0 else 0.3)]
)
def test_an_extreme_of_exact_floats_keeps_all_its_bits(end_of, tmp_path):
    follows(tmp_path, steps_until(end_of), *CALLS_WITH_COUNTS, shapes=[None, None])


@pytest.mark.parametrize(
    "end_of", [lambda count: min(0.2, count.float().item()), lambda count: 0.2 if count > 0 else count.float().item()]
)
def test_an_exact_float_that_is_chosen_over_a_measured_one_keeps_all_its_bits(end_of):
    model = steps_until(end_of)
    result = transplant.convert(model, CALLS_WITH_COUNTS[0], shapes=[None, None])
    for call in CALLS_WITH_COUNTS:
        assert_same(keras_outputs(result, call), torch_outputs(model, call))


def test_early_exits_follow_one_another():
    def run(m, x):
        for layer in m.layers:
            x = layer(x).tanh() + x
            if x.abs().max() > 9:
                return x
        return -x

    model = randomized(Net(run, layers=nn.ModuleList(nn.Linear(5, 5) for _ in range(6))))
    result = transplant.convert(model, (X,))
    assert sum(isinstance(layer, If) for layer in result.model.layers) == count_of(If, result.model) >= 5
    for x in (X, X * 3, X * 9):
        assert_same(keras_outputs(result, [x]), torch_outputs(model, [x]))


def test_a_chain_of_early_returns(tmp_path):
    steps = "".join(f"    x = x * 1.7\n    if x.max() > 9:\n        return x + {number}\n" for number in range(7))
    (tmp_path / "chain.py").write_text(f"def run(x):\n{steps}    return -x\n")
    follows(tmp_path, function(runpy.run_path(str(tmp_path / "chain.py"))["run"]), *VALUES, X * 0.3, X * 2)


def test_a_repeated_term_inside_a_branch_survives_tensorflows_optimizer(tmp_path):
    model = function(lambda x: x + x + x.amax(1, keepdim=True) if x.mean() < 2 else x.cumsum(1))
    result = transplant.convert(model, (X,), [("n", "t")])
    assert_same([result.model.predict_on_batch(X.numpy())], torch_outputs(model, [X]))
    result.save(tmp_path / "saved")


def test_an_array_argument_is_an_input():
    result = transplant.convert(function(lambda x, mask: x * torch.from_numpy(mask)), (X, np.ones(5, "float32")))
    assert_same(keras_outputs(result, [X, X[0]]), [(X * X[0]).numpy()])


def test_a_nan_under_a_padding_mask_does_not_spread():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    model = randomized(Net(lambda m, x, padding: m.net(x, src_key_padding_mask=padding), net=encoder))
    x, padding = torch.randn(2, 6, 4), torch.arange(6) >= torch.tensor([[4], [6]])
    converted(model, x, padding, on=[x.masked_fill(padding[..., None], math.nan), padding])


def masks_unless_one_step(x):
    mask = None if x.shape[1] == 1 else x.cos()
    scaled = x[:, :, None] * torch.ones(3)
    steps = scaled.shape[1]
    if mask is not None:
        scaled = scaled * mask[:, :, None]
    return scaled * steps


def test_a_shape_from_one_side_is_not_reused_on_the_other(tmp_path):
    follows(
        tmp_path, function(masks_unless_one_step), LENGTHS[0][:, :8], LENGTHS[0][:, :1], *LENGTHS[:4], shapes=[(2, "t")]
    )


def one_at_plain_sizes(x):
    """Stands for an operator of PyTorch that cannot take symbolic sizes."""
    if x._has_symbolic_sizes_strides:
        raise RuntimeError("Cannot call numel() on tensor with symbolic sizes")
    return 1


def test_the_examples_own_path_may_fail_only_in_the_trace():
    """Only the path for a batch of 1 can be traced with a dynamic size. So the model converts with a fixed one."""

    def run(x):
        if x.shape[0] == 1:
            return torch.cat([x, torch.ones(1, 2)], 1)
        return x + one_at_plain_sizes(x)

    x = torch.randn(3, 5)
    assert_same(keras_outputs(transplant.convert(function(run), x), [x]), [x.numpy() + 1])
