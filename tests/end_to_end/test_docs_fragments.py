"""Runs each `py` block of the users' pages. These are parts of scripts, so the names that they leave out are given."""

import ast
from pathlib import Path

import lightning as L
import pytest
import sklearn.metrics
import torch
import torchmetrics
from manual import ROOT, USERS_PAGES, blocks
from peft import AutoPeftModelForCausalLM
from tiny_transformers import save_llama, write_jsonl
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from toys import rows
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import dtrainer as dt
from dtrainer.launch import main
from dtrainer.loggers import TensorBoardLogger, WandbLogger

RUN_ELSEWHERE = ("hugging-face.md", "preferences.md")
"""Their blocks are whole scripts, which the tests of those recipes run."""

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


class Classifier(dt.Module):
    def __init__(self):
        super().__init__()
        self.lr = 0.1
        self.net = nn.Sequential()
        self.net.blocks = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.net.head = nn.Linear(4, 2)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)
        self.collection = torchmetrics.MetricCollection({"f1": torchmetrics.F1Score("multiclass", num_classes=2)})

    def training_step(self, batch):
        return cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1)

    def training_step(self, batch, batch_idx):
        return self.net(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


POINTS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
DATASET = TensorDataset(POINTS, (POINTS[:, 0] > 0).long())
LOADER = DataLoader(DATASET, 16)


class Shard(IterableDataset):
    def __init__(self, rank, size):
        self.indices = range(rank, len(DATASET), size)

    def __iter__(self):
        return (DATASET[index] for index in self.indices)


class Data(dt.DataModule):
    batch_size = 8

    def train_dataloader(self):
        return DataLoader(DATASET, self.batch_size)


def fragments(page):
    return blocks(ROOT / "docs" / page, "py")


def run(fragment, **given):
    """Return the fragment's variables. If its last statement is an expression, "result" is that value."""
    names = globals() | {"model": Classifier()} | given
    tree = ast.parse(fragment)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None, lineno=0, col_offset=0)
    exec(compile(tree, "the manual", "exec"), names)
    return names | {"result": eval(compile(ast.Expression(last), "the manual", "eval"), names)}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def test_callbacks():
    (fragment,) = fragments("callbacks.md")
    dt.Trainer("run", max_epochs=1, callbacks=[run(fragment)["LargestGradient"]()]).fit(Classifier(), LOADER)
    assert rows(Path("run"), "train")[0]["grad_max"] > 0


def test_checkpoints():
    training, loading = fragments("checkpoints.md")
    assert "val_loss" in run(training, train_loader=LOADER, val_loader=LOADER, test_loader=LOADER)["result"]
    run(loading)
    assert Path("model.safetensors").stat().st_size > Path("head.safetensors").stat().st_size


def test_data():
    loaders, weight, stream, new_data = fragments("data.md")
    run(loaders.replace("max_epochs=10", "max_epochs=1"), train_set=DATASET, val_set=DATASET)
    assert run(weight)["batch_weight"](None, {"labels": torch.tensor([[5, 6, -100]])}) == 1
    assert run(stream, trainer=dt.Trainer("stream", max_epochs=1))["trainer"].step == 8
    run(new_data.replace("20_000", "3"), second_stream=DataLoader(Shard(0, 1), 32))
    assert rows(Path("runs/a"), "train")[-1]["step"] == 3


def test_language_models():
    merged, adapter = fragments("language-models.md")
    write_jsonl(Path("chat.jsonl"), [{"prompt": "2 + 2?", "completion": "4"}])
    recipe = "dtrainer.recipes.causal_lm"
    model = f"--model {recipe}.CausalLM --model.name {save_llama('base')} --model.lora_rank 2"
    data = f"--data {recipe}.ChatData --data.train chat.jsonl --data.val_share 0 --data.cache_dir cache"
    assert main(f"{model} {data} --trainer.max_steps 1 --trainer.run_dir runs/chat".split()) == 0
    assert main(["export", "runs/chat", "--merge", "--output", "runs/tools/merged"]) == 0
    classes = {each.__name__: each for each in (AutoTokenizer, AutoPeftModelForCausalLM, GenerationConfig)}
    messages = [{"role": "user", "content": "Hi"}]
    inputs = run(merged.replace("=100", "=2"), **classes, messages=messages, tools=None)["inputs"]
    assert run(adapter.replace("=100", "=2"), **classes, inputs=inputs)["result"].numel() > inputs["input_ids"].numel()


def test_large_models(pools):
    layout, plan, deferred = fragments("large-models.md")
    options = run(layout)["result"].parallel
    assert (options.tensor_parallel, options.context_parallel) == (2, 4)
    net = run(deferred, name=save_llama("base"))["net"]
    assert torch.equal(net.lm_head.weight, AutoModelForCausalLM.from_pretrained("base").lm_head.weight)

    styles = run(plan)["tensor_parallel_plan"](None)

    def train(run_dir):
        model = Classifier()
        model.tensor_parallel_plan = lambda: styles
        model.blocks = model.net.blocks = nn.Sequential(nn.Sequential())
        model.blocks[0].up, model.blocks[0].down = nn.Linear(4, 8), nn.Linear(8, 4)
        dt.Trainer(run_dir, max_steps=1, parallel=dt.FSDP(tensor_parallel=2)).fit(model, LOADER)
        return tuple(model.blocks[0].up.weight.to_local().shape)

    assert pools[2].run(train, Path.cwd() / "split") == [(4, 4)] * 2


def test_lightning():
    (fragment,) = fragments("lightning.md")
    assert not run(fragment, model=Regressor(), loader=LOADER)["result"].missing_keys


def test_metrics():
    logging, outputs, intervals, loggers = fragments("metrics.md")

    class Logging(Classifier):
        def training_step(self, batch):
            loss = super().training_step(batch)
            self.accuracy.update(self.net(batch[0]), batch[1])
            self.collection.update(self.net(batch[0]), batch[1])
            run(logging, self=self, loss=loss, count=3, hits=1, asked=2, text="A text", image=torch.zeros(2, 2))
            return loss

        validation_step = run(outputs)["validation_step"]
        on_validation_end = run(outputs, sklearn=sklearn)["on_validation_end"]

    trainer = run(intervals.replace("max_epochs=10", "max_epochs=1"))["result"]
    trainer.fit(Logging(), LOADER, LOADER)
    assert {"tokens", "hit_rate", "val_acc", "epoch_loss", "f1", "val_f1"} <= trainer.metrics.keys()
    assert [type(each) for each in run(loggers)["result"].loggers] == [TensorBoardLogger, WandbLogger]


def test_same_numbers():
    (fragment,) = fragments("same-numbers.md")
    run(fragment, dataset=DATASET)
    assert rows(Path("runs/a"), "train")[-1]["epoch"] == 10


def test_speed():
    settings, finders = fragments("speed.md")
    trainer = run(settings.replace("max_epochs=10", "max_steps=1"))["result"]
    with torch.compiler.set_stance(force_backend="eager"):
        trainer.fit(Classifier(), LOADER)
    assert trainer.active_settings["precision"] == "bf16"
    found = run(finders.replace("=256", "=32").replace("runs/a", "runs/b"), data=Data())
    assert found["data"].batch_size == 32 and found["model"].lr != 0.1


def test_every_page_with_fragments_has_a_test():
    pages = [page for page in USERS_PAGES if page.name not in RUN_ELSEWHERE]
    assert all(f"test_{page.stem.replace('-', '_')}" in globals() for page in pages if blocks(page, "py"))
