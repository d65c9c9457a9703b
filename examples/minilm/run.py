"""Embeds sentences with all-MiniLM-L6-v2 on the wafer model, and prints their similarities."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import waferc

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MOST_TOKENS = 128
SENTENCES = [
    "A cat is asleep on the sofa.",
    "The kitten naps on the couch.",
    "The compiler places each layer on the wafer.",
    "Every layer of the network is mapped onto the chip.",
]


def fetch(name: str, folder: Path | None) -> str:
    return str(folder / name) if folder else hf_hub_download(REPOSITORY, name)


def tokenize(sentences: Sequence[str], tokenizer_file: str) -> dict[str, np.ndarray]:
    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.enable_truncation(MOST_TOKENS)
    tokenizer.enable_padding()
    encodings = tokenizer.encode_batch(list(sentences))
    return {
        "input_ids": np.array([found.ids for found in encodings], np.int64),
        "attention_mask": np.array([found.attention_mask for found in encodings], np.int64),
        "token_type_ids": np.array([found.type_ids for found in encodings], np.int64),
    }


def similarities(hidden: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Cosines between the sentences' means over their real tokens."""
    embeddings = (hidden * mask[..., None]).sum(1)
    embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
    return embeddings @ embeddings.T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--target", default="wse2")
    parser.add_argument("--model-dir", type=Path, help="holds onnx/model.onnx and tokenizer.json")
    args = parser.parse_args()
    try:
        model = fetch("onnx/model.onnx", args.model_dir)
        feeds = tokenize(args.sentences, fetch("tokenizer.json", args.model_dir))
    except Exception as error:  # Neither library has one type for its failures.
        sys.exit(f"cannot load {REPOSITORY}: {error}\nCheck the network, or pass --model-dir.")
    try:
        program = waferc.compile(model, args.target, shapes={n: x.shape for n, x in feeds.items()})
        hidden = program.run(feeds)["last_hidden_state"]
    except waferc.Error as error:
        sys.exit(str(error))
    print(program.report_text)
    print("Cosine similarity")
    for sentence, row in zip(args.sentences, similarities(hidden, feeds["attention_mask"])):
        print(*(f"{cosine:5.2f}" for cosine in row), "", sentence)


if __name__ == "__main__":
    main()
