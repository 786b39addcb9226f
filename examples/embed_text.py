"""Embed text on Ray with all-MiniLM-L6-v2, then search it.

Needs torchferry[ray] and transformers. Run: python examples/embed_text.py [MODEL]
"""

import sys

import ray.data
import torch
from transformers import AutoModel, AutoTokenizer

from torchferry.ray import iter_torch_batches, map_batches

MODEL = "sentence-transformers/all-MiniLM-L6-v2"

PASSAGES = [
    "Bees carry pollen from flower to flower as they gather nectar.",
    "The pull of the Moon raises two tides a day on most coasts.",
    "Yeast turns the sugar in dough into gas, which lifts the loaf.",
    "A compiler translates source code into instructions for a processor.",
    "Glaciers carve wide valleys as they creep downhill.",
    "A violin has four strings, tuned in fifths.",
    "Vaccines train the immune system to recognise a germ.",
    "Central banks raise interest rates to slow inflation.",
]
QUESTIONS = [
    "Which insects help plants to reproduce?",
    "Why does the sea rise and fall?",
    "What makes bread fluffy?",
]


class Embed(torch.nn.Module):
    """Unit vectors for a batch of strings. Each worker builds one."""

    def __init__(self, name):
        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModel.from_pretrained(name)

    def forward(self, text):
        tokens = self.tokenizer(
            list(text), padding=True, truncation=True, max_length=256, return_tensors="pt"
        ).to(self.model.device)
        states = self.model(**tokens).last_hidden_state
        total = (states * tokens["attention_mask"].unsqueeze(-1)).sum(dim=1)
        return {"embedding": torch.nn.functional.normalize(total)}


def main(model=MODEL):
    """Print and return the passage that is nearest to each question."""
    dataset = ray.data.from_items([{"text": text} for text in PASSAGES + QUESTIONS])
    embedded = map_batches(
        dataset, Embed, fn_constructor_args=[model], inputs="text", keep="text", batch_size=32
    )
    vectors = {}
    for batch in iter_torch_batches(embedded):
        vectors.update(zip(batch["text"], batch["embedding"], strict=True))

    passages = torch.stack([vectors[text] for text in PASSAGES])
    answers = []
    for question in QUESTIONS:
        score, best = (passages @ vectors[question]).max(dim=0)
        answers.append(PASSAGES[best])
        print(f"{question}\n  {score:.2f}  {answers[-1]}")
    return answers


if __name__ == "__main__":
    main(*sys.argv[1:])
