"""NumPy inside `forward`, against NumPy itself."""

import numpy as np
import pytest
import torch
from helpers.conversion_checks import assert_same, converted, function, in_tflite, keras_outputs, torch_outputs

import transplant
from transplant.capture.numpy import functions
from transplant.errors import UnsupportedError

FREE = [("n", "t", 4)]
EXAMPLE, OTHER = torch.randn(3, 5, 4), torch.randn(7, 11, 4)
TABLE = np.linspace(-1, 2, 12).reshape(4, 3)
CODES = torch.randn(4, 3)


def written(a):
    b = a.copy()
    b[:, 0] = 2
    b[b < -0.5] = 0
    b[..., 1:] += b[..., :-1]
    np.multiply(b, TABLE[:, 0], out=b)
    total = before = a.sum()
    total += 1
    return b, total, before


def filled(n, t):
    table = np.zeros((t, 4))
    angles = np.arange(t)[:, None] / 10000 ** (np.arange(2) / 2)
    table[:, 0::2], table[:, 1::2] = np.sin(angles), np.cos(angles)
    return table


OF_ARRAYS = {
    "reductions": [
        lambda a: (a.sum(), a.mean(1, keepdims=True), a.std(axis=(0, 2), ddof=1), np.var(a, 1), a.prod(2)),
        lambda a: (a.max(), a.min(1), np.amax(a, (0, 1)), np.amin(a, -1), np.ptp(a, 1), a.argmax(1), np.argmin(a)),
        lambda a: ((a > 0).all(2), np.any(a > 1, axis=1), np.count_nonzero(a > 0, axis=0), (a > 0).mean()),
        lambda a: (a.cumsum(1), np.cumsum(a > 0), np.cumprod(a, 2), np.diff(a, axis=1)),
        lambda a: (np.median(a, 2), np.median(a), np.average(a, 2, TABLE[:, 1]), np.linalg.norm(a, axis=-1)),
    ],
    "shapes": [
        lambda a: (a.T, a.transpose(1, 0, 2), np.swapaxes(a, 0, 2), np.moveaxis(a, 0, -1), a.ravel(), a.flatten()),
        lambda a: (a.reshape(len(a), -1), np.reshape(a, -1), np.expand_dims(a, (0, 2)).squeeze((0, 2))),
        lambda a: (np.atleast_1d(a.sum()), np.atleast_2d(a[0, 0]), np.broadcast_to(a[0], np.shape(a)), np.ndim(a) * a),
        lambda a: (np.concatenate([a, a > 0], 1), np.stack([a, -a], -1), np.hstack([a, a]), np.vstack([a[0], TABLE.T])),
        lambda a: (np.dstack([a, a]), np.column_stack([a[0], a[1, :, 0]]), np.append(a, [1.0]), *np.split(a, [1], 2)),
        lambda a: (np.tile(a, (2, 1, 1)), a.repeat(2, 1), np.roll(a, 2, 1), np.tril(a), np.triu(a, 1)),
        lambda a: (np.flip(a, 1), np.fliplr(a), np.flipud(a), np.ascontiguousarray(a.T), np.array([a[0], a[1]])),
        lambda a: [np.pad(a, ((0, 1), (2, 3), (6, 0)), mode) for mode in ("edge", "wrap", "reflect", "symmetric")],
        lambda a: (np.pad(a, 1, constant_values=2), np.zeros_like(a), np.ones_like(a, int), np.full_like(a, 2.5)),
    ],
    "indexing": [
        lambda a: (a[1], a[:, None, -1, 1:3], a[..., ::-1], a[None, :, 3:0:-2], a[:, -2::-1], a[0, 1, 2]),
        lambda a: (a[:, [0, 2]], a[0, :, [1, 3]], a[a > 0], a[np.arange(len(a)), a[..., 0].argmax(1)]),
        lambda a: (np.take(TABLE, a.argmax(2), 0), np.take_along_axis(a, np.argsort(a, 1), 1), np.sort(a)),
        lambda a: (*np.where(a > 1), *a.clip(0).nonzero(), np.argwhere(a > 1)),
        lambda a: np.searchsorted(np.float32([-1, 0, 1]), a),
        written,
    ],
    "arithmetic": [
        lambda a: (2 - a / 3, a**2, -a % 0.7, a // 0.7, abs(a), (a > 0) & ~(a > 1), a == a.max(), TABLE[:, 0] * a),
        lambda a: (a * np.float64(2), a.argmax(1) / 2, a.argmax(2) * a[..., 0], np.square(a.argmax(1)), np.sign(a)),
        lambda a: (np.where(a > 0, a, 0), np.where(a > 0, 1.0, 0), np.clip(a, -1, None), a.clip(min=TABLE[:, 0])),
        lambda a: (a @ TABLE, np.dot(a, a[0].T), a[0].dot(a.swapaxes(1, 2)), np.outer(a[0], a[1])),
        lambda a: (np.einsum("ntc,cd->nd", a, TABLE), np.tensordot(a, TABLE, 1), np.isclose(a, a[0])),
        lambda a: (a.round(), np.around(a, 1), a.astype(np.int32), a.astype(float), np.nan_to_num(a * np.nan)),
    ],
}
OF_SIZES = [
    lambda n, t: (np.sqrt(t), np.log(t), np.ceil(t / 8), np.prod((n, t)), np.max([n, t]), np.minimum(n, 4) * 0.5),
    lambda n, t: (np.arange(t), np.arange(1, t, 2, np.float32), np.arange(0, 1, 1 / t), np.array([n, t]) / 2),
    lambda n, t: (np.linspace(-1, 1, t), np.linspace(0, n, t, endpoint=False), np.full((n, 2), t), np.eye(n, t, 1)),
    lambda n, t: (np.ones(int(np.ceil(t / 4))), np.ones(np.floor(t / 2).astype(int), bool), np.triu(np.ones((t, t)))),
    lambda n, t: (*np.meshgrid(np.arange(n), np.arange(t)), TABLE * t, np.tile(TABLE, (n, 1))),
    filled,
]


def tensors(results):
    results = results if isinstance(results, list | tuple) else [results]
    return [torch.from_numpy(np.array(result)) for result in results]


def of_arrays(cases):
    return function(lambda x: [tensors(case(x.detach().cpu().numpy())) for case in cases])


def of_sizes(cases):
    return function(lambda x: [x + 1, *(tensors(case(*x.shape[:2])) for case in cases)])


@pytest.mark.parametrize("family", OF_ARRAYS)
def test_functions(family):
    converted(of_arrays(OF_ARRAYS[family]), EXAMPLE, on=[OTHER], shapes=FREE)


def test_every_ufunc():
    def run(a):
        operands = {"f": [a * 0.3, a[0] + 2], "l": [(a * 9).astype(int), a.argmax(2)[..., None]]}
        for ufunc in (getattr(np, name) for name in functions.UFUNCS if name != "matmul"):
            takes_floats = any(types.startswith("f") for types in ufunc.types)
            yield ufunc(*operands["f" if takes_floats else "l"][: ufunc.nin])

    converted(of_arrays([lambda a: list(run(a))]), EXAMPLE, shapes=[None])


def test_dynamic_sizes_stay_free(tmp_path):
    model = of_sizes(OF_SIZES)
    result = converted(model, EXAMPLE, on=[OTHER], shapes=FREE)
    assert_same(in_tflite(result, tmp_path)([OTHER]), torch_outputs(model, [OTHER]))


def crossings(x):
    a = x.numpy(force=True)
    return [
        torch.from_numpy(np.clip(a - a.mean(axis=1, keepdims=True), -1, 1)).float() * x,
        torch.from_numpy(np.tanh(a @ TABLE)).float(),
        (x * torch.from_numpy(np.where(a * TABLE[:, 0] > 0.1, 1.0, 0.5))).float(),
        torch.tensor(a * TABLE[:, 1], dtype=torch.float32) + torch.as_tensor(np.asarray(x.detach())) + x.new_tensor(a),
        torch.FloatTensor(a * TABLE[:, 2]) + torch.Tensor(a),
        x[torch.LongTensor(a[:, 0, 0].argsort())] + x[:, a[0, :, 0].argmax()][:, None],
        x / np.sqrt(x.size(1)) + np.log(x.size(1)) * x + x * np.exp(-x.size(0) / 9) + np.float64(2) * x,
        x[np.argsort(a[:, 0, 0])] + CODES[a[0, :4].argmax(1)].sum() + CODES.numpy()[0, 1],
        x[:, : np.log2(np.float32(2) * np.array(x.size(1), np.float32)).astype(int).item()],
        x.view(-1, np.prod(x.shape[1:])).clamp(max=a.std()),
        np.exp(x.detach()) + torch.tensor([a.min(), a.max()]).sum() + isinstance(a, np.ndarray),
    ]


def test_between_tensors_and_arrays(tmp_path):
    model, real = function(crossings), (np.asarray, torch.from_numpy)
    result = converted(model, EXAMPLE, on=[OTHER], shapes=FREE)
    assert_same(in_tflite(result, tmp_path)([OTHER]), torch_outputs(model, [OTHER]))
    assert (np.asarray, torch.from_numpy) == real and not hasattr(torch.SymInt, "__array_ufunc__")


def test_a_number_of_numpys_leaves_a_tensor_alone():
    model = function(lambda x: np.sqrt(2) * x + np.float32(3) * x.size(1) * x + np.sqrt(x.size(0)) * x)
    result = converted(model, EXAMPLE, on=[OTHER], shapes=FREE)
    assert not {"detach", "to"} & {layer.type for layer in result.spec.layers}


def overwritten(x):
    y = x * 2
    a = y.numpy()
    view, copies = a[:, 1:], [a.astype(np.float32), a.flatten(), a[0, 0, 0], +a, torch.tensor(a)]
    a[:, 1] = 0
    view *= 3
    torch.from_numpy(a)[0].add_(1)
    y[..., 0].neg_()
    return y, tensors([view, *copies[:-1]]), copies[-1]


def test_writes_reach_what_shares_the_memory():
    converted(function(overwritten), EXAMPLE, on=[OTHER], shapes=FREE)


def test_whole_numbers_are_cut_from_doubles(tmp_path):
    model = function(lambda x: x[:, np.linspace(0, x.shape[1] - 1, 50).astype(int)])
    result = converted(model, EXAMPLE, shapes=FREE)
    for x in (torch.randn(1, steps, 4) for steps in (1, 2, 3, 8, 15, 29)):
        assert_same(keras_outputs(result, [x]), torch_outputs(model, [x]))
    with pytest.raises(UnsupportedError, match="float64"):
        result.save(tmp_path / "model.tflite")


def writes_backwards(a):
    b = a + 1
    b[::-1][0] = 0
    return b


def reads_backwards(a):
    b = a + 1
    view = np.flip(b)[1:]
    b += 1
    return view


def fills_a_real_array(a):
    b = np.zeros(4)
    b[:] = a[0, 0]
    return b


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (lambda a: np.unwrap(a), "NumPy's unwrap"),
        (lambda a: np.maximum.accumulate(a), "maximum.accumulate"),
        (lambda a: np.exp(a, out=a.copy(), where=a > 0), "exp with"),
        (lambda a: a.sum(initial=1), "initial"),
        (lambda a: a.view(np.int32), "ndarray.view"),
        (lambda a: TABLE[a.argmax(2)], "actual numbers"),
        (fills_a_real_array, "actual numbers"),
        (writes_backwards, "reversed view"),
        (reads_backwards, "reversed view"),
    ],
)
def test_refusals(case, message):
    with pytest.raises(UnsupportedError, match=rf"{message}.*test_arrays.py:\d+"):
        transplant.convert(of_arrays([case]), (EXAMPLE,), shapes=[None])
