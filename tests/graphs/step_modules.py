"""Modules with the habits of real training code. `why` is the reason for which one must run eagerly, or None."""

import collections
import copy
import functools
import itertools
import logging
import random
import time
import types

import numpy as np
import torch
import torch.nn.functional as F
import torchmetrics
from torch import nn
from torch.utils.checkpoint import checkpoint

import dtrainer as dt

MODULES = {}


class Plain(dt.Module):
    why = None

    def __init_subclass__(cls):
        if cls.__module__ == __name__:
            MODULES[cls.__name__] = cls

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2), nn.Linear(8, 3))
        self.build()

    def build(self):
        pass

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y)

    def training_step(self, batch):
        loss = self.loss(*batch)
        self.log("twice_loss", 2 * loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02, fused=True)
        return [optimizer, dt.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.97))]

    def after_step(self, step):
        """A callback calls this."""

    def outcome(self):
        """What else must be as after eager steps."""


MODULES["Plain"] = Plain


# These are replayed.


class Noise(Plain):
    def loss(self, x, y):
        return super().loss(x + 0.1 * torch.randn_like(x), y)


class UnusedLayer(Plain):
    """AdamW would decay it, if it got a gradient of zeros."""

    def build(self):
        self.unused = nn.Linear(2, 2)


class TeachersUpdate(Plain):
    def build(self):
        self.teacher = copy.deepcopy(self.net).requires_grad_(False)

    def loss(self, x, y):
        self.teacher.eval()
        with torch.no_grad():
            for own, other in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
                own.data.lerp_(other, 0.1)
        return super().loss(x, y) + F.mse_loss(self.net(x), self.teacher(x))


class RollingQueue(Plain):
    def build(self):
        self.register_buffer("queue", torch.zeros(16, 3))

    def loss(self, x, y):
        outputs = self.net(x)
        self.queue.copy_(torch.cat([outputs.detach(), self.queue])[:16])
        return F.cross_entropy(outputs - self.queue.mean(0), y)


class LazyCache(Plain):
    scale = None

    def loss(self, x, y):
        if self.scale is None:
            self.scale = torch.arange(4.0, device=x.device)
        return super().loss(x * self.scale, y)


class IndexPassedOn(Plain):
    def shared_step(self, batch, batch_idx, stage):
        return self.loss(*batch)

    def training_step(self, batch, batch_idx):
        return self.shared_step(batch, batch_idx, "train")


class CounterOfACallback(Plain):
    def build(self):
        self.history = []

    def after_step(self, step):
        self.history.append(step)
        self.last_step = step


class Metrics(Plain):
    def build(self):
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
        self.all_losses = torchmetrics.CatMetric()
        self.both = torchmetrics.MetricCollection({"low": torchmetrics.MinMetric(), "high": torchmetrics.MaxMetric()})

    def loss(self, x, y):
        outputs = self.net(x)
        self.f1.update(outputs, y)
        self.log("f1", self.f1)
        self.log("batch_accuracy", self.accuracy(outputs, y))
        loss = F.cross_entropy(outputs, y)
        self.all_losses.update(loss + 1)
        self.log_dict(self.both(loss))
        loss *= 2
        return loss

    def outcome(self):
        return self.all_losses.compute().tolist(), self.accuracy.update_count


class Checkpointing(Plain):
    def loss(self, x, y):
        return F.cross_entropy(checkpoint(self.net[2:], self.net[:2](x), use_reentrant=False), y)


class ReentrantCheckpointing(Plain):
    def loss(self, x, y):
        return F.cross_entropy(checkpoint(self.net[2:], self.net[:2](x), use_reentrant=True), y)


class GradientPenalty(Plain):
    def loss(self, x, y):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(self.net[0](x).square().sum(), x, create_graph=True)
        return super().loss(x, y) + 0.01 * slope.square().mean()


class ChangesItsBatch(Plain):
    def training_step(self, batch):
        y = batch.pop()
        return self.loss(batch[0].mul_(2), y)


class ParametrizedAndTied(Plain):
    def build(self):
        nn.utils.parametrizations.weight_norm(self.net[0])
        nn.utils.parametrizations.spectral_norm(self.net[4])
        self.before = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.before[1].weight = self.before[0].weight

    def loss(self, x, y):
        return super().loss(self.before(x), y)


@functools.cache
def _positions(length, device):
    return torch.arange(length, device=device)


class CachedTensor(Plain):
    def loss(self, x, y):
        return super().loss(x * _positions(4, x.device), y)


class InferenceMode(Plain):
    @torch.inference_mode()
    def validation_step(self, batch):
        self.log("val_loss", (self.net(batch[0]) * F.one_hot(batch[1], 3)).sum())


# A callback changes these once, so they are captured again.


class ChangedWeight(Plain):
    weight_of_loss = 1.0

    def loss(self, x, y):
        return self.weight_of_loss * super().loss(x, y)

    def after_step(self, step):
        if step == 7:
            self.weight_of_loss = 0.1


class ChangedDropout(Plain):
    def after_step(self, step):
        self.net[3].p = 0.2 if step < 7 else 0.5


class ChangedMode(Plain):
    def after_step(self, step):
        if step == 7:
            self.net[1].eval()


class Unfrozen(Plain):
    def build(self):
        self.net[0].requires_grad_(False)

    def after_step(self, step):
        self.net[0].requires_grad_(step >= 7)


class ReplacedBuffer(Plain):
    def build(self):
        self.register_buffer("shift", torch.zeros(4))

    def loss(self, x, y):
        return super().loss(x * (1 + self.shift), y)

    def after_step(self, step):
        if step == 7:
            self.shift = torch.arange(4.0, device=self.device)


class ReplacedData(Plain):
    def after_step(self, step):
        if step == 7:
            self.net[4].weight.data = self.net[4].weight.data * 2


class AddedHook(Plain):
    def after_step(self, step):
        if step == 7:
            self.net[2].register_forward_hook(lambda module, inputs, output: output * 2)


class ChangedConfig(Plain):
    def build(self):
        self.config = types.SimpleNamespace(losses={"smoothing": [0.0]})

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y, label_smoothing=self.config.losses["smoothing"][0])

    def after_step(self, step):
        self.config.losses["smoothing"][0] = 0.3 * (step >= 7)


TEMPERATURE = 1.0


class ChangedGlobal(Plain):
    def build(self):
        self.after_step(0)

    def loss(self, x, y):
        return F.cross_entropy(self.net(x) / TEMPERATURE, y)

    def after_step(self, step):
        global TEMPERATURE
        TEMPERATURE = 1.0 if step < 7 else 3.0


class ChangedClosure(Plain):
    def build(self):
        scale = 1.0

        def set_scale(value):
            nonlocal scale
            scale = value

        self.set_scale, self.scaled = set_scale, lambda x: x * scale

    def loss(self, x, y):
        return self.scaled(super().loss(x, y))

    def after_step(self, step):
        if step == 7:
            self.set_scale(0.1)


class ComputedName(Plain):
    def build(self):
        self.weight_1 = 1.0

    def loss(self, x, y):
        return getattr(self, f"weight_{x.ndim - 1}") * super().loss(x, y)

    def after_step(self, step):
        self.weight_1 = 1.0 if step < 7 else 0.1


class ChangedArray(Plain):
    def build(self):
        self.weights = np.ones(2)

    def loss(self, x, y):
        return float(self.weights[1]) * super().loss(x, y)

    def after_step(self, step):
        self.weights[1] = 1.0 if step < 7 else 0.1


class _Reversal(torch.autograd.Function):
    strength = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * _Reversal.strength


class ChangedInBackward(Plain):
    def build(self):
        self.after_step(0)

    def loss(self, x, y):
        return F.cross_entropy(self.net[1:](_Reversal.apply(self.net[0](x))), y)

    def after_step(self, step):
        _Reversal.strength = 1.0 if step < 7 else -1.0


# These must run eagerly.


class WarmUpWeight(Plain):
    why = r"reads trainer\.step"

    def loss(self, x, y):
        return min(1.0, (self.trainer.step + 1) / 10) * super().loss(x, y)


class LaterPhase(Plain):
    why = r"reads trainer\.epoch"

    def loss(self, x, y):
        return super().loss(x if self.trainer.epoch < 2 else -x, y)


class EveryTenthBatch(Plain):
    why = "uses batch_idx"

    def training_step(self, batch, batch_idx):
        return self.loss(*batch) * (5 if batch_idx == 6 else 1)


class IndexInAHelper(IndexPassedOn):
    why = "uses batch_idx"

    def shared_step(self, batch, index, stage):
        return self.loss(*batch) * [1, 1, 1, 1, 1, 1, 5, 5, 5][index]


class AnnealedByACallback(ChangedWeight):
    why = r"depends on self\.weight_of_loss, which keeps changing"

    def after_step(self, step):
        self.weight_of_loss *= 0.9


class ReadsTheLearningRate(Plain):
    why = r"depends on .*'lr'.*, which keeps changing"

    def loss(self, x, y):
        self.log("rate", self.trainer.optimizers[0].param_groups[0]["lr"])
        return super().loss(x, y)


class MixupFromNumPy(Plain):
    why = "uses NumPy's random numbers"

    def loss(self, x, y):
        share = np.random.beta(1, 1)
        return super().loss(share * x + (1 - share) * x.flip(0), y)


class RareFlipFromPython(Plain):
    why = "uses Python's random numbers"

    def loss(self, x, y):
        return super().loss(-x if random.random() < 0.2 else x, y)


class LayerDrop(Plain):
    why = "uses the CPU's random numbers"

    def loss(self, x, y):
        return super().loss(x.sin() if torch.rand([]) < 0.2 else x, y)


class OwnNumPyGenerator(Plain):
    why = r"uses self\.draw, which is a random generator"

    def build(self):
        self.draw = np.random.default_rng(0)

    def loss(self, x, y):
        return super().loss(x * self.draw.random(), y)


class SetsASeed(Plain):
    why = "sets a seed"

    def loss(self, x, y):
        torch.manual_seed(3)
        return super().loss(x, y)


class OwnCounter(Plain):
    why = r"changes self\.calls"
    calls = 0

    def loss(self, x, y):
        self.calls += 1
        return super().loss(x, y) * (1 if self.calls < 9 else 3)

    def outcome(self):
        return self.calls


class CounterOfTheClass(Plain):
    why = r"changes CounterOfTheClass\.calls"

    def build(self):
        type(self).calls = 0

    def loss(self, x, y):
        type(self).calls += 1
        return super().loss(x, y)

    def outcome(self):
        return self.calls


class CounterInALayer(Plain):
    why = r"changes self\.net\.2\.seen"

    def build(self):
        self.net[2].seen = 0

    def loss(self, x, y):
        self.net[2].seen += len(x)
        return super().loss(x, y)

    def outcome(self):
        return self.net[2].seen


CALLS = []


class GlobalList(Plain):
    why = "changes CALLS"

    def build(self):
        CALLS.clear()

    def loss(self, x, y):
        CALLS.append(len(x))
        return super().loss(x, y)

    def outcome(self):
        return list(CALLS)


class AttributeSetByAHook(Plain):
    """torch's older `spectral_norm`, `weight_norm` and pruning all do this."""

    why = r"changes self\.net\.0\.weight"

    def build(self):
        nn.utils.spectral_norm(self.net[0])

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y)


class MetricInADict(Plain):
    why = "is a torchmetrics object and no submodule"

    def build(self):
        self.by_stage = {"train": torchmetrics.CatMetric(nan_strategy="disable")}

    def loss(self, x, y):
        self.by_stage["train"].update(x.sum())
        return super().loss(x, y)

    def outcome(self):
        return self.by_stage["train"].update_count


class CountsByAMetric(Plain):
    why = "reads the state of a torchmetrics object"

    def build(self):
        self.mean = torchmetrics.MeanMetric()

    def loss(self, x, y):
        self.mean.update(x)
        return super().loss(x, y) * (1 if self.mean.update_count < 7 else 0.1)


class ListOfOutputs(Plain):
    why = r"changes self\.outputs"

    def build(self):
        self.outputs = collections.defaultdict(list)

    def loss(self, x, y):
        loss = super().loss(x, y)
        self.outputs["loss"].append(loss.detach())
        return loss

    def outcome(self):
        return torch.stack(self.outputs["loss"]).tolist()


class RecentLosses(Plain):
    why = r"changes self\.recent"

    def build(self):
        self.recent = collections.deque(maxlen=1)

    def loss(self, x, y):
        loss = super().loss(x, y)
        baseline = self.recent[0] if self.recent else 1.0
        self.recent.append(loss.detach())
        return loss / baseline


class HiddenState(Plain):
    why = r"changes self\.carry"
    carry = 0.0

    def loss(self, x, y):
        outputs = self.net(x) + self.carry
        self.carry = outputs.detach().mean(0)
        return F.cross_entropy(outputs, y)


class Center(Plain):
    why = r"changes self\.center"

    def build(self):
        self.register_buffer("center", torch.zeros(3))

    def loss(self, x, y):
        outputs = self.net(x)
        self.center = 0.9 * self.center + 0.1 * outputs.detach().mean(0)
        return F.cross_entropy(outputs - self.center, y)


class TeacherByAssignment(TeachersUpdate):
    why = r"changes self\.teacher\."

    def loss(self, x, y):
        for own, other in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            own.data = 0.9 * own.data + 0.1 * other.data
        return Plain.loss(self, x, y) + F.mse_loss(self.net(x), self.teacher(x))


class QueueWithAPointer(Plain):
    why = "reads a tensor's values on the host"

    def build(self):
        self.register_buffer("queue", torch.zeros(5, 3))
        self.register_buffer("pointer", torch.zeros((), dtype=torch.int64))

    def loss(self, x, y):
        outputs = self.net(x)
        self.pointer += 1
        self.queue[int(self.pointer) % 5] = outputs.detach().mean(0)
        return F.cross_entropy(outputs - self.queue.mean(0), y)


class SkipsBadBatches(Plain):
    why = "reads a tensor's values on the host"

    def loss(self, x, y):
        loss = super().loss(x, y)
        return loss if loss < 1.2 else loss / 10


class BooleanMask(Plain):
    why = "reads a tensor's values on the host"

    def loss(self, x, y):
        return super().loss(x, y) + self.net[0](x[y > 0]).square().sum() / 100


class ToNumPy(Plain):
    why = "reads a tensor's values on the host"

    def loss(self, x, y):
        self.log("positive", float(np.mean(y.cpu().numpy() > 0)))
        return super().loss(x, y)


class AssignmentThroughAMask(Plain):
    why = "makes the host wait for the GPU"

    def loss(self, x, y):
        x = x.clone()
        x[y > 0] = x.mean(0)
        return super().loss(x, y)


class ClassWeightsFromAList(Plain):
    why = "copies a tensor from the CPU"

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y, torch.tensor([1.0, 2.0, 3.0], device=x.device))


class AttributeOnTheCpu(Plain):
    why = "copies a tensor from the CPU"

    def build(self):
        self.scale = torch.tensor(1.0)

    def loss(self, x, y):
        return super().loss(x, y) * self.scale

    def after_step(self, step):
        self.scale.mul_(0.9)


class CyclingIterator(Plain):
    why = r"uses self\.scales, which is an iterator"

    def build(self):
        self.scales = itertools.cycle([1, 1, 1, 1, 1, 1, 1, 5])

    def loss(self, x, y):
        return next(self.scales) * super().loss(x, y)


class ReadsTheClock(Plain):
    why = "reads the clock"

    def loss(self, x, y):
        start_s = time.perf_counter()
        loss = super().loss(x, y)
        self.log("is_slow", float(time.perf_counter() - start_s > 1000))
        return loss


class Prints(Plain):
    why = "prints"

    def loss(self, x, y):
        print("a step")
        return super().loss(x, y)


class WritesALog(Plain):
    why = "reads the clock"

    def loss(self, x, y):
        logging.getLogger("a step").critical("a step")
        return super().loss(x, y)


class ComputesWithAMetric(Metrics):
    why = "computes with the value that a torchmetrics object returns"

    def loss(self, x, y):
        outputs = self.net(x)
        self.all_losses.update(x.sum())
        return F.cross_entropy(outputs, y) * (2 - self.accuracy(outputs, y))


class ComputesAMetric(Metrics):
    why = r"calls compute\(\) of a torchmetrics object"

    def loss(self, x, y):
        loss = super().loss(x, y)
        self.log("so_far", self.accuracy.compute())
        return loss


class OwnBackward(Plain):
    why = "runs a backward pass of its own"

    def loss(self, x, y):
        super().loss(-x, y).backward()
        return super().loss(x, y)


class ReadsGradients(Plain):
    why = "uses the gradients"

    def loss(self, x, y):
        gradient = self.net[0].weight.grad
        return super().loss(x, y) * (1 if gradient is None else 1 + gradient.norm())


class ReadsInBackward(Plain):
    why = "reads a tensor's values on the host"

    def loss(self, x, y):
        outputs = self.net(x)
        outputs.register_hook(lambda gradient: gradient / max(1.0, 5 * gradient.norm().item()))
        return F.cross_entropy(outputs, y)


class GradientHook(Plain):
    why = "has a hook for its gradient"

    def after_step(self, step):
        if step == 5:
            self.net[0].weight.register_hook(lambda gradient: -gradient)


class KeepsGradients(Plain):
    why = "has gradients that a callback or an optimizer keeps"

    def build(self):
        self.kept = []

    def after_step(self, step):
        self.kept.append(self.net[0].weight.grad.detach())

    def outcome(self):
        return torch.stack(self.kept).tolist()


class HiddenCounter(Plain):
    """Nothing shows the state but the operations."""

    why = "does other work from one batch to the next"

    def build(self):
        self.count = bytearray(1)

    def after_step(self, step):
        self.count[0] += 1

    def loss(self, x, y):
        return super().loss(x, y) * (1 + self.count[0])
