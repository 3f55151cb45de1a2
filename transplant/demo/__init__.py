"""Trains the demo's segmenter to tell discs from squares, and leaves an example to copy."""

import logging
from pathlib import Path

import torch

from transplant._support import stamps
from transplant._support.files import check_destinations, staging
from transplant.demo.model import Segmenter
from transplant.errors import TransplantError

_STEPS, _BATCH, _SIDE = 200, 16, 48


def draw_shapes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy pictures of a disc and a square in random colours, and each pixel's class."""
    grid = torch.stack(torch.meshgrid(torch.arange(_SIDE), torch.arange(_SIDE), indexing="ij"))
    images, labels = 0.2 * torch.randn(count, 3, _SIDE, _SIDE), torch.zeros(count, _SIDE, _SIDE, dtype=torch.long)
    for label, norm in ((1, 2), (2, torch.inf)):
        centres, radii = 8 + torch.rand(count, 2, 1, 1) * (_SIDE - 16), 6 + 4 * torch.rand(count, 1, 1)
        inside = torch.linalg.vector_norm(grid - centres, norm, dim=1) < radii
        images += inside[:, None] * (0.4 + torch.rand(count, 3, 1, 1))
        labels[inside] = label
    return images, labels


def train() -> tuple[Segmenter, float]:
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = Segmenter()
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
        for _ in range(_STEPS):
            images, labels = draw_shapes(_BATCH)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        images, labels = draw_shapes(64)
    return model, (model.eval()(images).argmax(1) == labels).float().mean().item()


def write_example(folder: Path, force: bool = False) -> float:
    """Writes model.py, model.pth and config.yaml, and returns the trained model's pixel accuracy."""
    texts = {name: (Path(__file__).parent / name).read_bytes() for name in ("model.py", "config.yaml")}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        others = [name for name in texts if (folder / name).exists() and (folder / name).read_bytes() != texts[name]]
    except OSError as problem:
        raise TransplantError(f"Cannot use the folder {folder}: {problem.strerror}.") from problem
    advice = "Name another folder"
    if others and not force:
        raise TransplantError(
            f"The demo would overwrite {folder / others[0]}, which differs from its own. {advice}, or pass --force."
        )
    for name in ("model.pth", "model.keras"):
        stamps.check_unnamed(folder / name, force, f"The demo would overwrite it. {advice}")
    check_destinations([folder / name for name in (*texts, "model.pth")], [], lambda _: False)
    logging.getLogger("transplant").info("Training a small segmenter")
    model, accuracy = train()
    with staging() as stage:
        for name, text in texts.items():
            stage(folder / name).write_bytes(text)
        checkpoint = stage(folder / "model.pth")
        with checkpoint.open("wb") as file:
            torch.save(model.state_dict(), file)
        stamps.stamp_binary(checkpoint)
    return accuracy
