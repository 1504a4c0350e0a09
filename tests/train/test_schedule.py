"""When `dt.Schedule` steps its scheduler."""

import torch
from toys import Scalar, column, numbers, trainer

import dtrainer as dt


def test_a_schedule_steps_after_every_step_by_default(tmp_path):
    class Halving(Scalar):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 1.0)
            return optimizer, dt.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))

    trainer(tmp_path, max_epochs=1, log_every="1 step").fit(Halving(), numbers(3, 1))
    assert column(tmp_path, "train", "lr") == [1.0, 0.5, 0.25]
