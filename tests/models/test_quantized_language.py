"""SmolLM2's quantized files, measured on a text that neither calibrates nor judges them."""

import pytest
import torch
import transformers

import transplant
from transplant.export.generating.forcing import forced_logits
from transplant.pipeline.language.model import text_inputs

pytestmark = pytest.mark.slow
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "Every autumn, millions of birds leave the forests of northern Europe and fly south to spend the winter in Africa. "
    "For a long time nobody knew how they found their way. Some people even believed that swallows slept in the mud at "
    "the bottom of ponds. Today we know that young birds use the sun by day and the stars by night, and that many of "
    "them can also sense the magnetic field of the Earth. The journey is dangerous. Storms can blow them far out to "
    "sea, and the desert offers neither food nor water for more than a thousand miles. To prepare, a small bird may "
    "double its weight in a few weeks. Scientists now follow them with transmitters that weigh less than a coin, and "
    "have found that some return to the very same bush year after year. When a marsh along the route is drained to "
    "make room for farms or houses, the effect can be seen in countries on the other side of the world."
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Both are saved under the default limits."""
    folder = tmp_path_factory.mktemp("smollm2")
    bundle = transplant.convert_pretrained(f"hf:{NAME}", generate=True)
    for mode in ("dynamic", "int4"):
        bundle.save(folder / f"{mode}.tflite", quantize=mode)
    return folder, bundle.report


@pytest.mark.parametrize(("mode", "most"), [("dynamic", 0.02), ("int4", 0.15)])
def test_smollm2_keeps_its_next_tokens(files, mode, most):
    folder, report = files
    (row,) = (row for row in report.comparisons if row.kl_divergence is not None and f"{mode}.tflite" in row.subject)
    assert row.kl_divergence <= most

    ids = transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt")["input_ids"][0]
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
        expected = model(ids[None]).logits[0, 3:-1].log_softmax(1)
    logits = forced_logits(folder / f"{mode}.tflite", text_inputs(ids[:4].numpy()), ids[4:].numpy())
    actual = torch.tensor(logits).log_softmax(1)
    assert torch.nn.functional.kl_div(actual, expected, log_target=True, reduction="batchmean") <= most


def test_smollm2_is_clearly_smaller_in_int4(files):
    folder, _ = files
    assert (folder / "int4.tflite").stat().st_size < 0.75 * (folder / "dynamic.tflite").stat().st_size
