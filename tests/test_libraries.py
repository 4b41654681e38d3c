"""Training libraries and wrappers, for real, in the lines that the docs show."""

import csv
import importlib
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from federations import ALGORITHMS, Blobs, blobs, quick, same
from torch import nn
from twins import (
    SIZES,
    assert_follows,
    batches_of,
    by_the_papers,
    from_the_docs,
    in_an_app,
    small,
    usual_loop,
)

import fedbloom
from fedbloom.clients import TorchClient, local_training, messages
from fedbloom.errors import ProtocolError

each_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)
pytestmark = pytest.mark.usefixtures("doubles")


def documented(heading, **given):
    """Run the body of a train function from the page."""
    body = textwrap.indent(from_the_docs("own-loop.md", f"### {heading}"), "    ")
    page = {"local_training": local_training}
    exec(f"def client({', '.join(given)}):\n{body}", page)
    return page["client"](**given)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def train(model, optimizer, loader, accelerator=None):
    for inputs, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        accelerator.backward(loss) if accelerator else loss.backward()
        optimizer.step()


@each_algorithm
def test_lightning(algorithm):
    import lightning

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = small()

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return sgd(self)

    def client(model, i, message, context):
        loader = batches_of(i)
        return documented("Lightning", model=model, loader=loader, message=message, context=context)

    found = {n.removeprefix("net."): t for n, t in in_an_app(algorithm, Lit, client).items()}
    assert_follows(found, by_the_papers(algorithm, small, usual_loop))


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = BertConfig(
        vocab_size=12, num_hidden_layers=1, initializer_range=0.2, **sizes, **dropout
    )
    return BertForSequenceClassification(config)


def rows_of(client):
    """As a tokenizer gives them: lists, padded to one length."""
    rng = np.random.default_rng(client)
    return [
        {
            "input_ids": [*rng.integers(1, 12, length).tolist(), *[0] * (6 - length)],
            "attention_mask": [1] * length + [0] * (6 - length),
            "labels": length % 2,
        }
        for length in rng.integers(2, 7, SIZES[client]).tolist()
    ]


def stacked(rows):
    return {key: torch.tensor([row[key] for row in rows]) for key in rows[0]}


def whole_batch_loop(epochs, optimizer=sgd, rows=rows_of):
    def loop(model, client, step):
        made = optimizer(model)
        for _ in range(epochs(client)):
            made.zero_grad()
            model(**stacked(rows(client))).loss.backward()
            step(made)

    return loop


@each_algorithm
def test_hugging_faces_trainer(algorithm):
    from transformers import TrainingArguments

    def client(model, i, message, context):
        arguments = TrainingArguments(
            "trainer",
            per_device_train_batch_size=64,
            num_train_epochs=2 + i,
            learning_rate=0.01,
            adam_epsilon=1e-3,  # or Adam would magnify the rounding of gradients that are zero
            lr_scheduler_type="constant",
            max_grad_norm=0,
            save_strategy="no",
            use_cpu=True,
        )
        given = {"arguments": arguments, "dataset": rows_of(i), "message": message}
        return documented("Hugging Face", model=model, context=context, **given)

    def adam(model):
        return torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)

    expected = by_the_papers(algorithm, bert, whole_batch_loop(lambda i: 2 + i, adam))
    assert_follows(in_an_app(algorithm, bert, client), expected)


def through(heading):
    def client(model, i, message, context):
        given = {"optimizer": sgd(model), "loader": batches_of(i), "train": train}
        torch.manual_seed(i)
        return documented(heading, model=model, message=message, context=context, **given)

    return client


@each_algorithm
def test_accelerate(algorithm):
    expected = by_the_papers(algorithm, small, usual_loop)
    assert_follows(in_an_app(algorithm, small, through("Accelerate")), expected)


@each_algorithm
def test_opacus(algorithm):
    from opacus import PrivacyEngine

    def loop(model, client, step):
        """Opacus clips and noises, and only then does the rule see the gradients."""
        torch.manual_seed(client)
        given = {"module": model, "optimizer": sgd(model), "data_loader": batches_of(client)}
        model, private, loader = PrivacyEngine().make_private(
            **given, noise_multiplier=1.0, max_grad_norm=1.0
        )
        for inputs, labels in loader:
            private.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            private.pre_step()
            step(private.original_optimizer)

    expected = by_the_papers(algorithm, small, loop)
    assert_follows(in_an_app(algorithm, small, through("Opacus")), expected)


def test_our_client_takes_accelerates_loader_and_optimizer():
    from accelerate import Accelerator

    def client(model, i, message, context):
        prepare = Accelerator().prepare
        options = {"optimizer": lambda _: prepare(sgd(model)), "context": context}
        return TorchClient(prepare(model), prepare(batches_of(i)), **options).answer(message)

    expected = by_the_papers("scaffold", small, usual_loop)
    assert_follows(in_an_app("scaffold", small, client), expected)


def with_opacus(model):
    from opacus import GradSampleModule

    return GradSampleModule(model)


def with_a_wrapped_layer(model):
    model[0] = nn.DataParallel(model[0])
    return model


WRAPPERS = {
    "compile": lambda model: torch.compile(model, backend="aot_eager"),
    "parallel": nn.DataParallel,
    "opacus": with_opacus,
    "inside": with_a_wrapped_layer,
}


@each_algorithm
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("side", ["client", "server"])
def test_either_side_of_an_app_may_wrap_its_model(algorithm, wrapper, side):
    def make(where):
        return WRAPPERS[wrapper](small()) if side == where else small()

    def client(model, i, message, context):
        options = {"learning_rate": 0.05, "momentum": 0.9, "context": context}
        return TorchClient(model, batches_of(i), **options).answer(message)

    found = in_an_app(algorithm, lambda: make("client"), client, make("server").state_dict())
    expected = by_the_papers(algorithm, small, usual_loop)
    assert_follows(zip(expected, found.values(), strict=True), expected)


class Small(Blobs):
    wrapper = None

    def model(self):
        return WRAPPERS[self.wrapper](small()) if self.wrapper else small()


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_task_stores_the_plain_model(wrapper, monkeypatch):
    plain = quick(Small, algorithm="scaffold")
    monkeypatch.setattr(Small, "wrapper", wrapper)
    result = quick(Small, algorithm="scaffold")
    assert_follows(result.state_dict, plain.state_dict)
    assert "model/0.weight" in np.load(result.folder / "checkpoint/state.npz")
    inputs, _ = blobs(5, 0).tensors
    torch.testing.assert_close(*(fedbloom.load_model(r.folder)(inputs) for r in (result, plain)))


def test_a_module_that_is_merely_named_module_keeps_its_name():
    class Named(Blobs):
        def model(self):
            (model := nn.Sequential()).add_module("module", nn.Linear(4, 3))
            return model

    assert list(quick(Named).state_dict) == ["module.weight", "module.bias"]


def with_lora():
    from peft import LoraConfig, get_peft_model

    return get_peft_model(bert(), LoraConfig(task_type="SEQ_CLS", r=2))


@each_algorithm
def test_a_server_may_send_pefts_adapters_alone(algorithm):
    from peft import get_peft_model_state_dict

    def client(model, i, message, context):
        options = {"learning_rate": 0.05, "momentum": 0.9, "batch_size": 64, "context": context}
        return TorchClient(model, rows_of(i), local_epochs=2 + i, **options).answer(message)

    found = in_an_app(algorithm, with_lora, client, get_peft_model_state_dict(with_lora()))
    model = with_lora()
    model.load_state_dict(by_the_papers(algorithm, with_lora, whole_batch_loop(lambda i: 2 + i)))
    assert_follows(found, get_peft_model_state_dict(model))


def test_adapters_that_the_server_lacks_are_refused():
    sent = {name: tensor.numpy() for name, tensor in bert().state_dict().items()}
    received = [*sent.values()], {messages.NAMES: "\n".join(sent)}
    with pytest.raises(ProtocolError, match="server's model has no adapters"):
        local_training(with_lora(), None, received, None).__enter__()


def gpt():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=12, n_embd=8, n_layer=1, n_head=2, **dropout))


def text_of(client):
    rows = rows_of(client)
    return [row | {"labels": [token or -100 for token in row["input_ids"]]} for row in rows]


@pytest.mark.parametrize(("make", "rows"), [(bert, rows_of), (gpt, text_of)])
def test_tokenized_rows_and_a_hugging_face_model_need_nothing_more(make, rows):
    class Text(fedbloom.Task):
        evaluation_batch_size = 7

        def model(self):
            return make()

        def train_data(self, client_id):
            return rows(client_id)

        def test_data(self):
            return sorted(rows(0), key=lambda row: sum(row["attention_mask"]))

    settings = {"num_clients": 2, "batch_size": 64, "local_epochs": 2, "learning_rate": 0.05}
    result = quick(Text, algorithm="scaffold", rounds=3, **settings)
    loop = whole_batch_loop(lambda _: 2, rows=rows)
    # Hugging Face computes a language model's loss in float32.
    assert_follows(result.state_dict, by_the_papers("scaffold", make, loop), atol=1e-6)
    model = fedbloom.load_model(result.folder, model=make())
    assert result.history[-1]["test-loss"] == pytest.approx(model(**stacked(rows(0))).loss.item())


def test_the_lora_example_trains_and_stores_only_its_adapters(monkeypatch):
    from transformers import BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "a", "very", "film"]
    BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained("tiny")
    (base := bert().bert).save_pretrained("tiny")
    rng = np.random.default_rng(0)
    with Path("reviews.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerow(["Label", "Text"])
        for label in ["good", "bad"] * 100:
            text = " ".join([label, *rng.choice(words[7:], rng.integers(4))])
            csv.writer(file, delimiter=";").writerow([label, text])

    sys.path.insert(0, str(Path(__file__).parents[1] / "examples/lora"))
    lora, built = importlib.import_module("lora"), []
    make = lora.Lora.model
    monkeypatch.setattr(lora.Lora, "model", lambda task: built.append(1) or make(task))
    options = "reviews.csv --base tiny --algorithm scaffold --learning-rate 0.03 --local-epochs 4"
    result = lora.main(options.split())
    assert (len(built), result.history[-1]["accuracy"]) == (1, 1)

    stored = np.load(result.folder / "checkpoint/state.npz")
    names = [name for name in stored if name.startswith("model/")]
    assert len(names) == 2 * 2 + 2  # A and B for queries and values, and the head
    assert all(name.startswith(("model/bert.encoder", "model/classifier")) for name in names)
    model = fedbloom.load_model(result.folder, model=lora.Lora("reviews.csv", base="tiny").model())
    assert same(model.get_base_model().state_dict(), result.state_dict)
    assert same(model.unload().bert.state_dict(), base.state_dict())
