"""Fourier transforms in a .tflite file, at lengths that are dynamic or too long for a stored matrix."""

import pytest
import torch
from helpers.conversion_checks import assert_same, converted, function, in_tflite, torch_outputs
from torch import fft


def check(run, example, shape, others, folder):
    model = function(run)
    lite = in_tflite(converted(model, torch.randn(example), shapes=[shape]), folder)
    for other in others:
        inputs = [torch.randn(other)]
        assert_same(lite(inputs), torch_outputs(model, inputs))


def test_a_filter_over_an_image(tmp_path):
    def run(x):
        spectrum = fft.rfft2(x, norm="ortho")
        return fft.irfft2(torch.complex(spectrum.imag.relu(), spectrum.real), x.shape[1:], norm="ortho")

    sizes = [(1, 7, 5), (3, 1, 2), (2, 512, 3), (1, 513, 6), (1, 2, 4099), (1, 3, 1026)]
    check(run, (2, 6, 8), ("batch", "height", "width"), sizes, tmp_path)


def test_the_frequencies_of_a_dynamic_length(tmp_path):
    def run(x):
        return x * fft.fftfreq(x.shape[1], 0.3), fft.rfftfreq(n=x.shape[1]) + x[:, :1]

    check(run, (2, 8), ("batch", "length"), [(1, 1), (3, 7), (1, 12)], tmp_path)


def test_a_long_fixed_length(tmp_path):
    check(lambda x: torch.view_as_real(fft.rfft(x)), (2, 10_007), ("batch", 10_007), [(3, 10_007)], tmp_path)


@pytest.mark.slow
def test_every_kind_with_cut_and_padded_signals(tmp_path):
    def run(x):
        n = x.shape[1]
        z = torch.complex(x, x.flip(1) * 2)
        spectra = fft.fft(z, 2 * n + 1), fft.ifft(z, n - 1, norm="forward"), fft.ihfft(x) * 2, fft.rfft(x, n + 3)
        return *map(torch.view_as_real, spectra), fft.hfft(z), fft.irfft(z, n), fft.rfft(-x.abs()).angle()[:, 0]

    check(run, (2, 9), ("batch", "length"), [(1, 2), (3, 97), (2, 600), (1, 7919), (1, 160_000)], tmp_path)
