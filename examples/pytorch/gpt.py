"""Pre-trains a small GPT on the bytes of a text, by weight streaming on a fabric of 36 PEs.

The weights and AdamW's state would not fit there, nor would a batch's activations. So the compiler
runs the layers as a loop, recomputes them for the backward pass, and picks a micro-batch.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

import estimator_api.pytorch as cstorch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--text", type=Path, help="any file (default: Python's language reference)")
parser.add_argument("--backend", default="CSX", help="CSX, the wafer, or CPU")
parser.add_argument("--target", default="6x6")
parser.add_argument("--model_dir", type=Path, default="model_dir")
parser.add_argument("--steps", type=int, default=300)
args = parser.parse_args()

BATCH, LENGTH, EVALUATIONS = 16, 64, 6
text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
if len(text) < (least := 10 * BATCH * LENGTH):
    parser.error(f"{args.text} has {len(text):,} bytes. Give a text of at least {least:,}.")
tokens = torch.tensor(list(text))
training, held_out = tokens.tensor_split([len(tokens) * 9 // 10])


def batches() -> Iterator[Tensor]:
    windows = training.unfold(0, LENGTH, 1)
    while True:
        yield windows[torch.randint(len(windows), (BATCH,))]


torch.manual_seed(0)
sizes = {"vocab_size": 256, "n_positions": LENGTH, "n_embd": 64, "n_layer": 4, "n_head": 4}
model = GPT2LMHeadModel(GPT2Config(**sizes, use_cache=False, bos_token_id=None, eos_token_id=None))
model.loss_type = "ForCausalLM"
backend = cstorch.backend(args.backend, args.model_dir, target=args.target, mode="streaming")
compiled = cstorch.compile(model, backend)
optimizer = cstorch.optim.AdamW(model.parameters(), lr=2e-3)


@cstorch.trace
def training_step(batch: Tensor) -> Tensor:
    loss = compiled(input_ids=batch, labels=batch).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss


@torch.no_grad()
def held_out_loss() -> float:
    """Plain PyTorch works it out, from the weights that the wafer has trained."""
    windows = held_out.unfold(0, LENGTH, LENGTH)[:256]
    loss = model.eval()(input_ids=windows, labels=windows).loss.item()
    model.train()
    return loss


print(f"step 0: held-out loss {held_out_loss():.4f}")
executor = cstorch.utils.data.DataExecutor(cstorch.utils.data.DataLoader(batches), args.steps)
for step, batch in enumerate(executor, 1):
    loss = training_step(batch)
    if step % max(args.steps // EVALUATIONS, 1) == 0:
        print(f"step {step}: loss {loss.item():.4f}, held-out loss {held_out_loss():.4f}")

model.save_pretrained(folder := args.model_dir / "pretrained")
print(f"saved in {folder}")
if program := backend.programs.get("training_step"):
    report = program.report
    print(
        f"micro-batches of {report['micro_batch'] or BATCH}; an estimated "
        f"{report['samples_per_second'] * LENGTH:,.0f} tokens a second on {args.target}"
    )
