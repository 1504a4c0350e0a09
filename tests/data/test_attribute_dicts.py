"""A batch may be a dict whose `__getattr__` raises `KeyError`."""

import pytest
import torch
from toys import Scalar, trainer


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class WithMember(AttributeDict):
    def __init__(self, **items):
        super().__init__(**items)
        vars(self)["source"] = "a file"


@pytest.mark.parametrize("kind", [AttributeDict, WithMember])
def test_the_step_gets_the_batch(tmp_path, kind):
    seen = []

    class Reads(Scalar):
        def training_step(self, batch):
            seen.append((type(batch), vars(batch), batch.inner.x.tolist()))
            return self.weight * batch.pop("y").mean()

        def validation_step(self, batch):
            self.log("val_loss", batch.y.mean())

    batch = kind(inner=kind(x=torch.arange(2)), y=torch.ones(2))
    trainer(tmp_path, max_epochs=2).fit(Reads(), [batch], [batch])
    assert seen == [(kind, vars(batch), [0, 1])] * 2
