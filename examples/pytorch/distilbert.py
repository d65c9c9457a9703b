"""Fine-tunes a pretrained DistilBERT to tell praise from complaint, and saves it for transformers.

The reviews are made from word lists. The held-out ones use words that training never sees.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import estimator_api.pytorch as cstorch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
parser.add_argument("--backend", default="CSX", help="CSX, the wafer, or CPU")
parser.add_argument("--cs_ip", help="a system from `waferc serve` (default: a local wafer model)")
parser.add_argument("--model_dir", type=Path, default="model_dir")
parser.add_argument("--layers", type=int, default=2, help="how many of the top layers to train")
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()

TRAINING = (
    ["film", "meal", "hotel", "book"],
    ["bad", "awful", "dull", "poor", "horrible", "boring"],
    ["good", "great", "lovely", "superb", "brilliant", "charming"],
)
HELD_OUT = (
    ["concert", "service"],
    ["terrible", "dreadful", "disappointing", "useless"],
    ["wonderful", "excellent", "delightful", "fantastic"],
)


def reviews(things: list[str], *opinions: list[str]) -> list[dict[str, Any]]:
    return [
        {"text": f"the {thing} was {word} .", "label": label}
        for label, words in enumerate(opinions)
        for thing, word in itertools.product(things, words)
    ]


def encode(samples: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    # One length for all batches, since each shape needs a compile.
    options = {"padding": "max_length", "truncation": True, "max_length": 8, "return_tensors": "pt"}
    tokens = tokenizer([sample["text"] for sample in samples], **options)
    return {**tokens, "labels": torch.tensor([sample["label"] for sample in samples])}


torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(args.model)
model = AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2).train()
model.distilbert.requires_grad_(False)
for layer in list(model.distilbert.transformer.layer)[::-1][: args.layers]:
    layer.requires_grad_(True)
# With streamed weights, this step compiles in seconds rather than minutes.
backend = cstorch.backend(args.backend, args.model_dir, cs_ip=args.cs_ip, mode="streaming")
compiled = cstorch.compile(model, backend)
optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-4)


@cstorch.trace
def training_step(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    optimizer.zero_grad()
    loss = compiled(**batch).loss
    loss.backward()
    optimizer.step()
    return loss


loader = cstorch.utils.data.DataLoader(
    torch.utils.data.DataLoader, reviews(*TRAINING), 8, shuffle=True, collate_fn=encode
)
for step, batch in enumerate(cstorch.utils.data.DataExecutor(loader, args.steps), 1):
    loss = training_step(batch)
    if step % 5 == 0:
        print(f"step {step}: loss {loss.item():.4f}")

for part in (model, tokenizer):
    part.save_pretrained(folder := args.model_dir / "fine_tuned")

# From here on, nothing of waferc is used.
trained, batch = (
    AutoModelForSequenceClassification.from_pretrained(folder),
    encode(reviews(*HELD_OUT)),
)
right = trained(**batch).logits.argmax(-1) == batch["labels"]
print(f"saved in {folder}; held-out accuracy {right.float().mean():.4f}")
