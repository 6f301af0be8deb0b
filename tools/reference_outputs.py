"""Record what the examples' original PyTorch models answer, in examples/data. It needs no jaxship:

uv run --no-project --with torch --with timm --with transformers tools/reference_outputs.py
"""

import base64
import io
import json
from pathlib import Path

import timm
import torch
import transformers
from PIL import Image, ImageDraw

DATA = Path(__file__).parent.parent / "examples" / "data"


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        ["Ship it.", "The server is a year behind."], padding=True, return_tensors="pt"
    )
    mask = batch["attention_mask"]
    pooled = (transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state * mask[..., None]).sum(1)
    embedding = torch.nn.functional.normalize(pooled).double().round(decimals=7)
    return {"ids": batch["input_ids"].tolist(), "mask": mask.tolist()}, {"embedding": embedding.tolist()}


def modernbert():
    """The second text is longer than the reach of the local layers."""
    name = "answerdotai/ModernBERT-base"
    texts = ["Ship the cafe\u0301's    order.", " ".join(f"Server {number} is a year behind." for number in range(14))]
    batch = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    hidden = transformers.AutoModel.from_pretrained(name)(**batch).last_hidden_state
    pooled = (hidden * batch["attention_mask"][..., None]).sum(1)
    embedding = torch.nn.functional.normalize(pooled).double().round(decimals=7)
    return {"text": texts}, {"embedding": embedding.tolist()}


def resnet18():
    """A drawing at the size that the model scales to, so that resampling filters play no part."""
    image, file = Image.new("RGB", (235, 235), "skyblue"), io.BytesIO()
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle((80, 20, 155, 215), 12, "black")
    for index, colour in enumerate(("red", "yellow", "lime")):
        draw.ellipse((92, 30 + 62 * index, 143, 81 + 62 * index), colour)
    image.save(file, "JPEG", quality=70)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    probabilities, classes = network(transform(Image.open(file))[None]).softmax(-1).topk(5)
    return {"jpeg": [{"b64": base64.b64encode(file.getvalue()).decode()}]}, {
        "classes": classes.tolist(),
        "probabilities": probabilities.tolist(),
    }


def distilgpt2():
    name = "distilbert/distilgpt2"
    tokenizer, network = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModelForCausalLM.from_pretrained(name),
    )
    prompts = [tokenizer(text)["input_ids"] for text in ("The capital of France is", "Compilers are")]
    tokens = [
        network.generate(torch.tensor([ids]), max_new_tokens=16, do_sample=False)[0, len(ids) :].tolist()
        for ids in prompts
    ]
    padding = [[0] * (len(prompts[0]) - len(ids)) for ids in prompts]
    request = {
        "ids": [ids + pad for ids, pad in zip(prompts, padding)],
        "mask": [[1] * len(ids) + pad for ids, pad in zip(prompts, padding)],
    }
    return request, {"tokens": tokens}


def sentiment():
    texts = ["The rollout went beautifully!", "It crashed again, and I lost the whole caf\u00e9's orders."]
    found = transformers.pipeline("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")(
        texts
    )
    return {"text": texts}, {key: [each[key] for each in found] for key in ("label", "score")}


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for record in (minilm, modernbert, resnet18, distilgpt2, sentiment):
        for kind, content in zip(("request", "reference"), record()):
            (DATA / f"{record.__name__}_{kind}.json").write_text(json.dumps(content) + "\n")
