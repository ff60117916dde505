"""Vision and speech models at full size. One ResNet is pretrained, and the others have seeded weights.

On an H100, `python -m tests.hardware.vision FOLDER` records their hashes and captures their kernels again.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from transformers.initialization import no_init_weights

import samebits as sb
from tests.hardware.operators import Draw, digest

DATA = Path(__file__).parent / "data"
RECORDED, CAPTURED = DATA / "h100-vision.json", DATA / "h100-vision-capture.json"
PRETRAINED = "microsoft/resnet-18"
WHISPER_BASE = {"d_model": 512, "encoder_layers": 6, "decoder_layers": 6, "encoder_ffn_dim": 2048}
WHISPER_BASE |= {"decoder_ffn_dim": 2048, "encoder_attention_heads": 8, "decoder_attention_heads": 8}
RUNS = {
    "pretrained ResNet-18 in float32": (None, {}, torch.float32, 2),
    "pretrained ResNet-18 in fp16": (None, {}, torch.float16, 3),
    "ResNet-50": ("resnet", {}, torch.bfloat16, 1),
    "ViT-B/16": ("vit", {}, torch.float16, 1),
    "Whisper base": ("whisper", WHISPER_BASE, torch.float16, 1),
}


def build(name, device="cpu"):
    """Return a function that runs the model, and gives the hash of its first output."""
    (kind, changes, dtype, batch), draw = RUNS[name], Draw("vision", name, "cpu")
    if kind:
        with no_init_weights():
            config = transformers.AutoConfig.for_model(kind, **changes)
            model = transformers.AutoModel.from_config(config, dtype=dtype)
        for own, x in sorted(model.named_parameters()):
            scale = 2.0 ** -(1 + x[0].numel().bit_length() // 2) if x.ndim > 1 else 1 / 8
            x.data.copy_(draw.normal(x.shape, dtype, scale, float(x.ndim == 1 and own.endswith("weight"))))
    else:
        model = transformers.AutoModelForImageClassification.from_pretrained(PRETRAINED, dtype=dtype)
    inputs = {"pixel_values": draw.normal([batch, 3, 224, 224], dtype)}
    if kind == "whisper":
        inputs = {"input_features": draw.normal([batch, 80, 3000], dtype), "decoder_input_ids": torch.arange(9)[None]}
    model, inputs = model.to(device).eval(), {key: x.to(device) for key, x in inputs.items()}

    def run():
        with torch.no_grad():
            out = model(**inputs)[0]
        assert out.isfinite().all()
        return digest([out])

    return run


if __name__ == "__main__":
    runs = {name: build(name, "cuda") for name in RUNS}
    about = {"gpu": torch.cuda.get_device_name(), "hashes": {name: run() for name, run in runs.items()}}
    Path(sys.argv[1], RECORDED.name).write_text(json.dumps(about, indent=1) + "\n")
    sb.torch.capture(lambda: [run() for run in runs.values()], rows=1).save(Path(sys.argv[1], CAPTURED.name))
