"""Reproduces a speech model's feature extractor as a module, which becomes the signature `preprocess_audio`."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from transplant.export.generating.audio import AudioFormat
from transplant.pipeline.sources.hub.inputs import noise
from transplant.pipeline.sources.hub.loading import Pretrained

MIN_SAMPLES = 2048  # `LogMel` takes no fewer, because it mirrors the recording's ends.
_TOLERANCE = 1e-4
_DECADES = 8  # Whisper's spectrogram keeps this range below its loudest value.


class LogMel(nn.Module):
    """Whisper's spectrogram: the logarithm of the power in mel bands, limited in range and scaled to about -1 to 1."""

    def __init__(self, extractor: Any) -> None:
        super().__init__()
        self.hop_length = extractor.hop_length
        self.register_buffer("stft_window", torch.hann_window(extractor.n_fft))
        self.register_buffer("mel_filters", torch.tensor(extractor.mel_filters.T, dtype=torch.float32).contiguous())

    def forward(self, waveform: Tensor) -> dict[str, Tensor]:
        window = self.stft_window
        spectrum = torch.stft(waveform, len(window), self.hop_length, window=window, return_complex=True)
        power = torch.view_as_real(spectrum)[:, :, :-1].square().sum(-1)
        logarithm = (self.mel_filters @ power).clamp(min=1e-10).log10()
        return {"features": (torch.maximum(logarithm, logarithm.amax() - _DECADES) + 4) / 4}


class StandardizedWaveform(nn.Module):
    """wav2vec 2.0's input: the samples with a mean of 0 and a variance of 1."""

    def forward(self, waveform: Tensor) -> dict[str, Tensor]:
        centred = waveform - waveform.mean()
        return {"features": centred / (centred.square().mean() + 1e-7).sqrt()}


class AudioPreprocessing(NamedTuple):
    """How a file gets from samples to the encoder's input. Without a module, the encoder takes the samples."""

    format: AudioFormat
    module: nn.Module | None


def takes_sound(source: Pretrained) -> bool:
    return source.config.is_encoder_decoder and source.model.main_input_name in ("input_features", "input_values")


def example_waveform(sampling_rate: int) -> Tensor:
    """Return three quarters of a second of a rising tone in noise, as a batch of one."""
    time = torch.arange(3 * sampling_rate // 4) / sampling_rate
    return 0.02 + 0.3 * torch.sin(2 * np.pi * 180 * time * (1 + 2 * time)) + 0.05 * noise(1, len(time))


def audio_preprocessing(source: Pretrained) -> AudioPreprocessing | None:
    """Return the preprocessing that gives what the model's feature extractor gives, or None if none does."""
    extractor = source.feature_extractor
    if not takes_sound(source) or not hasattr(extractor, "sampling_rate"):
        return None
    rate, name = extractor.sampling_rate, source.model.main_input_name
    candidates = [AudioPreprocessing(AudioFormat(rate, name), module) for module in (None, StandardizedWaveform())]
    if all(hasattr(extractor, setting) for setting in ("mel_filters", "n_fft", "hop_length", "n_samples")):
        candidates.append(AudioPreprocessing(AudioFormat(rate, name, extractor.n_samples), LogMel(extractor)))
    return next((candidate for candidate in candidates if _gives_same_features(candidate, extractor)), None)


def _gives_same_features(candidate: AudioPreprocessing, extractor: Any) -> bool:
    described, module = candidate
    waveform = example_waveform(described.sampling_rate)[:, : described.min_samples or None]
    try:
        extracted = extractor(waveform[0].numpy(), sampling_rate=described.sampling_rate, return_tensors="pt")
        expected = extracted[described.input_name]
    except (ValueError, TypeError, KeyError, ImportError):  # It takes or gives something else.
        return False
    waveform = nn.functional.pad(waveform, (0, max(described.min_samples - waveform.shape[1], 0)))
    features = module(waveform)["features"] if module else waveform
    return features.shape == expected.shape and bool(torch.allclose(features, expected.float(), atol=_TOLERANCE))
