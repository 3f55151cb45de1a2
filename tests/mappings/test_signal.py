"""Fourier transforms, spectrograms and complex numbers, against PyTorch."""

import json

import torch
from helpers.conversion_checks import assert_same, converted, from_yaml, function, keras_outputs
from torch import fft


def test_every_norm_at_any_length():
    def transforms(x):
        z = torch.complex(x, x.flip(1))
        operands = {fft.fft: x, fft.ifft: z, fft.rfft: x, fft.irfft: z, fft.hfft: z, fft.ihfft: x}
        return [run(it, norm=norm) for run, it in operands.items() for norm in (None, "ortho", "forward")]

    converted(function(transforms), torch.randn(2, 8), on=[torch.randn(3, 11)], shapes=[("batch", "time")])


def test_filtering_an_image_at_any_size():
    def filtered(x):
        spectrum = fft.rfft2(x, norm="ortho")
        return fft.irfft2(spectrum * spectrum.conj().abs(), x.shape[2:]), fft.ifftshift(x), fft.fftshift(x, 2)

    model = function(filtered)
    converted(model, torch.randn(2, 3, 6, 7), on=[torch.randn(1, 3, 5, 8)], shapes=[("n", 3, "h", "w")])


def test_stft_arguments():
    def spectra(x, window):
        return [
            torch.stft(x, 12, 3, 7, window, pad_mode="constant", onesided=False, return_complex=True),
            torch.stft(x[0], 9, win_length=5, window=window[:5], center=False, return_complex=False),
            torch.stft(x, 11, 4, 7, window, center=False, align_to_window=True, return_complex=True),
            torch.stft(torch.complex(x, x.cos()), 7, 9, window=window, normalized=True),
            torch.stft(x, 8, win_length=6, return_complex=True),
        ]

    converted(function(spectra), torch.randn(2, 41), torch.randn(7), shapes=[None, None])


def test_istft_arguments():
    def signals(x):
        z, window = torch.view_as_complex(x), torch.hamming_window(7)
        return [
            torch.istft(z, 7, 2, window=window, return_complex=True),
            torch.istft(z, 7, 3, window=window, center=False, onesided=False),
            torch.istft(z[0], 12, 3, 7, window, length=17),
            torch.istft(z[0], 12, 3, length=40),
            torch.istft(z, 13, 5, length=9),
        ]

    converted(function(signals), torch.randn(2, 7, 6, 2))


def test_spectral_gate_at_any_length():
    def gated(x):
        window = torch.hann_window(16)
        spectrum = torch.stft(x, 16, 4, window=window, return_complex=True)
        return torch.istft(spectrum * spectrum.abs().sigmoid(), 16, 4, window=window, length=x.shape[1])

    converted(function(gated), torch.randn(2, 64), on=[torch.randn(3, 91)], shapes=[("batch", "time")])


def test_windows_of_any_length(tmp_path):
    cases = [(f"{name}_window", it) for name in ("hann", "hamming", "blackman", "bartlett") for it in (True, False)]
    layers = [
        {"name": f"y{index}", "type": name, "window_length": "time", "periodic": periodic}
        for index, (name, periodic) in enumerate(cases)
    ]
    spec = {"inputs": {"x": {"shape": ["time"], "example": [7]}}, "layers": layers}
    result = from_yaml(json.dumps({**spec, "outputs": [it["name"] for it in layers]}), {}, tmp_path)
    for length in (1, 6):
        expected = [getattr(torch, name)(length, periodic).numpy() for name, periodic in cases]
        assert_same(keras_outputs(result, [torch.randn(length)]), expected)
