"""Quantized files of pretrained models, on photographs and sentences."""

import numpy as np
import pytest
import timm
import torch
import transformers
import yaml
from ai_edge_litert.interpreter import Interpreter
from helpers.control_checks import lite_outputs
from helpers.conversion_checks import Net, settled
from PIL import Image

import transplant
from transplant.cli import main
from transplant.pipeline.job import shipped_config

pytestmark = pytest.mark.slow
PHOTOGRAPHS = "astronaut.png chelsea.png coffee.png rocket.jpg motorcycle_left.png camera.png"
SUBJECTS = ["The old fisherman", "My neighbour's daughter", "A committee of engineers", "Nobody in the village"]
DEEDS = ["repaired the roof before winter.", "asked why prices keep rising.", "wrote a song about the sea."]
DEEDS += ["forgot the password again!", "will fly to Lisbon on 3 May.", "hates boiled cabbage."]


def photographs():
    folder = pytest.importorskip("skimage").__path__[0]
    return [Image.open(f"{folder}/data/{name}").convert("RGB") for name in PHOTOGRAPHS.split()]


@torch.no_grad()
def test_int8_resnet18_agrees_on_top_1(tmp_path):
    model, pictures = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), photographs()
    torch.manual_seed(0)
    crop = timm.data.create_transform(224, is_training=True, scale=(0.5, 1), color_jitter=0.2)
    samples = [crop(picture)[None] for _ in range(106) for picture in pictures]
    result = transplant.convert(model, (samples[0],))
    result.save(tmp_path / "m.tflite", static=True, quantize="int8", calibration=samples[:36])
    run = Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()
    same = [run(x=x.permute(0, 2, 3, 1).numpy())["output_0"].argmax() == model(x).argmax() for x in samples[36:]]
    print(f"top-1 agreement {np.mean(same):.3f}")
    assert np.mean(same) >= 0.95


@torch.no_grad()
def test_int8_yolo_keeps_boxes_and_scores(tmp_path):
    """With seeded weights, and the statistics of these photographs."""
    torch.manual_seed(0)
    crop = timm.data.create_transform(256, is_training=True, scale=(0.5, 1), mean=(0, 0, 0), std=(1, 1, 1))
    samples = [crop(picture)[None] for picture in photographs() * 5]
    net = pytest.importorskip("ultralytics.nn.tasks").DetectionModel("yolo11n.yaml", verbose=False)
    model = Net(lambda m, x: m.net(x)[0], net=settled(net, torch.cat(samples[:12]))).eval()
    result = transplant.convert(model, (samples[0],), [(1, 3, 256, 256)])
    result.save(tmp_path / "m.tflite", quantize="int8", calibration=samples[:24], max_error=0.05)
    print(*result.report.details[str(tmp_path / "m.tflite")], sep="\n")
    got = np.concatenate([lite_outputs(result, tmp_path / "m.tflite", [x])[0] for x in samples[24:]])
    expected = model(torch.cat(samples[24:])).numpy()
    errors = [np.linalg.norm((got - expected)[:, part]) / np.linalg.norm(expected[:, part]) for part in np.s_[:4, 4:]]
    print("boxes {:.3f}, scores {:.3f}".format(*errors))
    assert max(errors) <= 0.05


@torch.no_grad()
def embedded(model, batch):
    tokens = model(**{key: torch.from_numpy(x) for key, x in batch.items()}).last_hidden_state
    return torch.nn.functional.normalize((tokens * torch.from_numpy(batch["attention_mask"])[..., None]).sum(1)).numpy()


def test_quantized_sentence_embeddings(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    result, tokenizer = transplant.convert_pretrained(f"hf:{name}"), transformers.AutoTokenizer.from_pretrained(name)
    original = transformers.AutoModel.from_pretrained(name)
    texts = [f"{subject} {deed}" for deed in DEEDS for subject in SUBJECTS]
    batches = [dict(tokenizer(texts[start::6], padding=True, return_tensors="np")) for start in range(6)]
    batches = [{key: batch[key] for key in result.spec.inputs} for batch in batches]
    for mode, samples in (("dynamic", []), ("int16x8", [tuple(batch.values()) for batch in batches[:4]])):
        result.save(tmp_path / f"{mode}.tflite", quantize=mode, calibration=samples)
        run = Interpreter(str(tmp_path / f"{mode}.tflite")).get_signature_runner()
        for batch in batches[4:]:
            got, expected = run(**batch)["sentence_embedding"], embedded(original, batch)
            cosines = (got * expected).sum(1) / np.linalg.norm(got, axis=1)
            print(f"{mode}: cosine {cosines.min():.4f}")
            assert cosines.min() >= 0.99


def test_mediapipe_returns_the_labels(tmp_path):
    mediapipe, picture = pytest.importorskip("mediapipe"), photographs()[1]
    info = timm.data.ImageNetInfo()
    labels = [info.index_to_description(index) for index in range(1000)]
    config = yaml.safe_load(shipped_config("resnet18").read_text())
    preprocess = {"scale": 1 / 255, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    config["inputs"]["image"] |= {"preprocess": preprocess, "range": [0, 255]}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    torch.save(timm.create_model("resnet18.a1_in1k", pretrained=True).state_dict(), tmp_path / "model.pth")
    command = f"convert {tmp_path}/model.pth {tmp_path}/config.yaml --static -o {tmp_path}/m.tflite"
    command += f" --labels {tmp_path}/labels.txt"
    (tmp_path / "labels.txt").write_text("\n".join(labels))
    assert main(command.split()) == 0
    with mediapipe.tasks.vision.ImageClassifier.create_from_model_path(str(tmp_path / "m.tflite")) as classifier:
        found = classifier.classify(mediapipe.Image(mediapipe.ImageFormat.SRGB, np.asarray(picture)))
    assert "cat" in found.classifications[0].categories[0].category_name
