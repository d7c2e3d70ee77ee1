"""The models that models.py times, and inputs for them. All but MobileNetV2 are downloaded."""

from pathlib import Path
from typing import Any

import numpy as np

HUB = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
    "vit": "google/vit-base-patch16-224",
    "wav2vec2": "facebook/wav2vec2-base-960h",
    "resnet": "microsoft/resnet-50",
    "mobilenet": None,
}
TEXT = ("minilm", "distilbert")
TOKENS, PIXELS, AUDIO = 128, 224, 32000
BATCHES, CALIBRATION = (1, 8), 32


def _sentences(name: str, count: int) -> Any:
    """From Python's language reference."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    pages = [" ".join(text.split()) for text in topics.values() if len(text) > 1500][:count]
    tokenizer: Any = AutoTokenizer.from_pretrained(HUB[name])
    return np.array(tokenizer(pages, truncation=True, max_length=TOKENS)["input_ids"])


def _pictures(count: int, random: np.random.Generator) -> Any:
    """Crops of scikit-learn's two photographs."""
    from sklearn.datasets import load_sample_images

    photographs, crops = load_sample_images().images, []
    for k in range(count):
        top, left = random.integers(np.array(photographs[k % 2].shape[:2]) - PIXELS)
        crops.append(photographs[k % 2][top : top + PIXELS, left : left + PIXELS])
    return (np.array(crops).transpose(0, 3, 1, 2) / 255 - 0.45) / 0.25


def _sounds(count: int, random: np.random.Generator) -> Any:
    """Harmonics whose pitch and loudness wander, over noise."""
    time = np.linspace(0, 2, AUDIO)
    pitch, wander, beat = (random.uniform(*x, (count, 1)) for x in ((90, 250), (1, 3), (2, 5)))
    phase = 2 * np.pi * pitch * (time + 0.03 * np.sin(2 * np.pi * wander * time))
    voice = sum(random.random((count, 1)) / k * np.sin(k * phase) for k in range(1, 20))
    sound = voice * np.sin(np.pi * beat * time) ** 2 + 0.03 * random.standard_normal(voice.shape)
    return sound / sound.std(1, keepdims=True)


def samples(name: str, count: int) -> Any:
    if name in TEXT:
        return _sentences(name, count)
    make = _sounds if name == "wav2vec2" else _pictures
    return np.ascontiguousarray(make(count, np.random.default_rng(0)), np.float32)


def model_of(name: str) -> Any:
    import torch
    import transformers

    if name == "mobilenet":
        torch.manual_seed(0)
        config = transformers.MobileNetV2Config(tf_padding=False, num_labels=1000)
        model = transformers.MobileNetV2ForImageClassification(config)
        for module in model.modules():  # statistics that keep the activations near 1
            module.momentum = 1.0
        model(torch.from_numpy(samples(name, 4)))
        return model.eval()
    kinds = {"wav2vec2": "AutoModelForCTC", **dict.fromkeys(TEXT, "AutoModel")}
    kind = getattr(transformers, kinds.get(name, "AutoModelForImageClassification"))
    return kind.from_pretrained(HUB[name]).eval()


def export(name: str, folder: Path) -> None:
    """Both files, inputs to calibrate with, other inputs to time, and eager's results for those."""
    import torch

    class FirstResult(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model_of(name)

        def forward(self, x: Any) -> Any:
            return self.model(x)[0]

    torch.set_grad_enabled(False)
    model, x = FirstResult().eval(), samples(name, max(BATCHES) + CALIBRATION)
    np.savez(folder / "calibration.npz", x=x[max(BATCHES) :, None])
    for index, batch in enumerate(BATCHES):
        np.save(folder / f"input{index}.npy", x[:batch])
        np.save(folder / f"{index}.npy", model(torch.from_numpy(x[:batch])))
    example, dims = (torch.from_numpy(x[:2]),), ({0: torch.export.Dim("batch", max=64)},)
    program = torch.export.export(model, example, dynamic_shapes=dims)
    torch.export.save(program, folder / "model.pt2")
    torch.onnx.export(program, example, folder / "model.onnx", verbose=False)
