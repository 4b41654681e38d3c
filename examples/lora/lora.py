"""Fine-tunes a Hugging Face text classifier with LoRA, on a CSV with the columns text and label.

    python lora.py train.csv --test test.csv --algorithm scaffold

docs/own-task.md explains it.
"""

import argparse
import csv
import random
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from fedbloom import Task, simulate

BASE = "sentence-transformers/all-MiniLM-L6-v2"


class Lora(Task):
    max_grad_norm = 1.0

    def __init__(self, train="train.csv", test=None, base=BASE):
        self.base, self.train, self.test = base, read(train), read(test) if test else []
        self.classes = sorted({label for _, label in self.train})
        if len(self.classes) < 2:
            raise ValueError(f"{train} needs two or more classes.")
        if len({label.casefold() for label in self.classes}) < len(self.classes):
            raise ValueError(f"{train} spells a label in two ways: {self.classes}.")
        if unknown := {label for _, label in self.test} - set(self.classes):
            raise ValueError(f"{test} has labels that {train} lacks: {sorted(unknown)}.")
        random.Random(0).shuffle(self.train)
        if not test:  # a fifth is held out
            held = len(self.train) // 5
            self.test, self.train = self.train[:held], self.train[held:]
        self.tokenizer = AutoTokenizer.from_pretrained(base)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def model(self):
        base = AutoModelForSequenceClassification.from_pretrained(
            self.base,
            num_labels=len(self.classes),
            pad_token_id=self.tokenizer.pad_token_id,
            ignore_mismatched_sizes=True,  # a head for other classes
        )
        # PEFT freezes all but the adapters and the head, so only those travel.
        return get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16))

    def train_data(self, client_id):
        return self.train[client_id :: self.settings.num_clients]

    def test_data(self):
        return self.test

    def collate(self, examples):
        texts, labels = zip(*examples, strict=True)
        inputs = self.tokenizer(
            list(texts), padding=True, truncation=True, max_length=128, return_tensors="pt"
        )
        return inputs, torch.tensor([self.classes.index(label) for label in labels])

    def optimizer(self, parameters):
        return torch.optim.AdamW(parameters, self.settings.learning_rate)


def read(path):
    """The (text, label) of each row of a UTF-8 file, with commas, semicolons or tabs."""
    try:
        with Path(path).open(encoding="utf-8-sig", newline="") as file:
            separator = max(",;\t", key=file.readline().count)
            file.seek(0)
            reader = csv.reader(file, delimiter=separator, strict=True)
            rows = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except (UnicodeError, csv.Error) as error:
        raise ValueError(f"{path} is not a CSV in UTF-8: {error}.") from error
    header = [name.strip().lower() for name in rows[0][1]] if rows else []
    if (header.count("text"), header.count("label")) != (1, 1):
        raise ValueError(f"{path} needs a first line that names the columns text and label.")
    text, label = header.index("text"), header.index("label")
    for line, cells in rows[1:]:
        if len(cells) != len(header) or not cells[label].strip():
            raise ValueError(f"{path}, line {line}: it needs {len(header)} cells, and a label.")
    return [(cells[text], cells[label].strip()) for _, cells in rows[1:]]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("train")
    parser.add_argument("--test")
    parser.add_argument("--base", default=BASE, help="a model's name on the hub, or its folder")
    parser.add_argument("--algorithm", default="fedavg")
    parser.add_argument("--num-clients", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--local-epochs", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out")
    parser.add_argument("--resume", help="a run folder to continue, with the same options")
    settings = vars(parser.parse_args(arguments))
    try:
        task = Lora(settings.pop("train"), settings.pop("test"), settings.pop("base"))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return simulate(task=task, **settings)


if __name__ == "__main__":
    main()
