"""What FSDP cannot do is refused with the reason, and never gives wrong weights."""

import copy

import pytest
import torch
from block_model import Block, Stack, fit, loader, whole_weights
from torch import nn
from toys import At, trainer

import dtrainer as dt
from dtrainer.errors import UsageError, UsageTypeError


def rank():
    return torch.distributed.get_rank()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrap": Block}, "expected a list of module classes"),
        ({"wrap": "Block"}, "expected a list of module classes"),
        ({"wrap": [int]}, "expected a list of module classes"),
        ({"replicas": 0}, "replicas is 0"),
        ({"cpu_offload": "yes"}, "cpu_offload is 'yes'"),
        ({"activation_checkpointing": "Block"}, "activation_checkpointing is 'Block'"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, message):
    with pytest.raises((UsageError, UsageTypeError), match=message):
        dt.FSDP(**options)


@pytest.mark.parametrize(
    ("parallel", "message"),
    [
        (dt.FSDP(wrap=["Blok"]), "wrap names Blok, but .* It has Linear, Block, LayerNorm"),
        (dt.FSDP(wrap=[nn.ModuleList]), "ModuleList, which has no forward"),
        (dt.DDP(activation_checkpointing=["Blok"]), "activation_checkpointing names Blok"),
    ],
)
def test_a_wrong_class_is_refused_in_one_process_too(tmp_path, parallel, message):
    with pytest.raises(UsageError, match=message):
        fit(tmp_path, parallel=parallel)


def changed(change):
    def make_model():
        change(model := Stack())
        return model

    return make_model


def with_member(make_member):
    return changed(lambda model: setattr(model, "extra", make_member()))


def with_optimizer(make_optimizer):
    return changed(lambda model: setattr(model, "configure_optimizers", lambda: make_optimizer(model)))


def with_step(loss):
    return changed(lambda model: setattr(model, "training_step", lambda batch: loss(model, batch[0])))


def share_memory(model):
    model.blocks[1].up.weight.data = model.blocks[0].up.weight.data


def gradient_penalty(model, x):
    (gradient,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return gradient.square().mean()


def keep_a_list(model):
    kept = [model.head.weight]
    model.training_step = lambda batch: model(batch[0]).sum() + kept[0].sum()


def with_hook(name, change):
    return changed(lambda model: model.get_submodule(name).register_forward_hook(lambda m, *_: change(m), prepend=True))


def halve(module):
    with torch.no_grad():
        module.weight.mul_(0.5)


def halve_data(module):
    module.weight.data.mul_(0.5)


def assign_data(module):
    module.weight.data = module.weight.data * 0.5


class StoresALoss(Block):
    def forward(self, x):
        output, self.extra = super().forward(x), self.up(x).sum()
        return output


def add_stored_loss(model):
    model.blocks[0] = StoresALoss().double()
    model.training_step = lambda batch: model(batch[0]).sum() + model.blocks[0].extra


def add_block_that_works_in_place(model):
    model.blocks.insert(0, nn.Sequential(nn.ReLU(inplace=True), nn.Linear(5, 5).double()))


def deferred_with_shared_memory():
    with dt.defer_init():
        model = Stack()
        model.one, model.other = nn.Embedding(200, 200).double(), nn.Embedding(200, 200)
        model.other.weight = nn.Parameter(model.one.weight)
    return model


REFUSED = {
    "one.weight, other.weight: they are separate": deferred_with_shared_memory,
    "before FSDP replaced it": changed(keep_a_list),
    "changed first.weight in place": with_hook("first", halve),
    "changed head.weight in place": with_hook("head", halve_data),
    "changed blocks.1.down.weight in place": with_hook("blocks.1.down", halve_data),
    "assigned to the data of head.weight": with_hook("head", assign_data),
    "move that code into its forward": with_step(lambda model, x: model(x).sum() + model.blocks[0].up.weight.sum()),
    "changed its input in place": changed(add_block_that_works_in_place),
    "Return that tensor from the block's forward": changed(add_stored_loss),
    "they are on the meta device": with_member(lambda: nn.Linear(2, 2, device="meta")),
    "belong to lazy modules": with_member(lambda: nn.LazyLinear(2)),
    "extra.weight: their gradients are sparse": with_member(lambda: nn.Embedding(2, 2, sparse=True)),
    "max_norm changes them": with_member(lambda: nn.Embedding(2, 2, max_norm=1)),
    "they are complex": with_member(lambda: nn.Linear(2, 2, dtype=torch.complex128)),
    "separate parameters that share memory": changed(share_memory),
    "blocks.1 have the dtypes torch.float32, torch.float64": changed(lambda model: model.blocks[1].norm.float()),
    "Adafactor computes each update": with_optimizer(lambda model: torch.optim.Adafactor(model.parameters())),
    "Muon computes each update": with_optimizer(lambda model: torch.optim.Muon([model.first.weight])),
    "outside that block's forward": with_step(lambda model, x: model.blocks[0].up(model.first(x)).sum()),
    "computed gradients through a block": with_step(gradient_penalty),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_work_is_refused_before_the_first_update(pools, tmp_path, message):
    def train():
        with pytest.raises((UsageError, UsageTypeError), match=message):
            fit(tmp_path, REFUSED[message], callbacks=[At(1, lambda trainer: pytest.fail("It made a step."))])

    pools[1].run(train)


def test_an_assignment_to_data_in_a_callback_is_refused(pools, tmp_path):
    def train():
        with pytest.raises(UsageError, match=r"assigned to the data of head\.weight"):
            fit(tmp_path, callbacks=[At(1, lambda trainer: assign_data(trainer.model.head))])

    pools[1].run(train)


def test_cuda_graphs_are_refused(pools, tmp_path):
    def train():
        with pytest.raises(UsageError, match="uses CUDA graphs"):
            fit(tmp_path, compile="reduce-overhead")

    pools[1].run(train)


def test_replicas_must_divide_the_ranks(pools, tmp_path):
    def train():
        with pytest.raises(UsageError, match="replicas is 2, which does not divide the number of ranks, 3"):
            fit(tmp_path, parallel=dt.FSDP(replicas=2))

    pools[3].run(train)


def test_a_model_without_blocks_gets_a_warning(pools, tmp_path):
    def train():
        with pytest.warns(UserWarning, match="FSDP found no blocks"):
            fit(tmp_path, changed(lambda model: setattr(model, "blocks", nn.ModuleList())))

    pools[1].run(train)


def test_a_sharded_model_keeps_its_options_and_cannot_be_copied(pools, tmp_path):
    def train():
        model = fit(tmp_path, parallel=dt.FSDP(wrap=[]))
        with pytest.raises(UsageError, match=r"Pass the same parallel=dt\.FSDP"):
            trainer(tmp_path).validate(model, loader())
        with pytest.raises(UsageError, match="another value of wrap"):
            trainer(tmp_path, parallel=dt.FSDP()).validate(model, loader())
        with pytest.raises(UsageError, match="cannot be copied"):
            copy.deepcopy(model)

    pools[1].run(train)


class Chooses(Stack):
    """Blocks of equal size, so that FSDP's collectives match, and mix the two up."""

    def features(self, x):
        return self.blocks[rank()](x)


def test_ranks_that_run_different_blocks_get_an_error_and_no_update(two_ranks, tmp_path):
    def train():
        model = Chooses()
        before = whole_weights(model)
        with pytest.raises(UsageError, match=r"blocks that ran at step 0: blocks\.0 on rank 0; blocks\.1 on rank 1"):
            fit(tmp_path, lambda: model, global_batch_size=4)
        assert torch.equal(whole_weights(model), before)
        with pytest.raises(UsageError, match="disagree on the blocks that ran"):
            trainer(tmp_path, parallel=dt.FSDP()).validate(model, loader())

    two_ranks.run(train)


def test_ranks_that_freeze_different_parameters_get_an_error(two_ranks, tmp_path):
    def freeze(trainer):
        norm = trainer.model.blocks[0].norm
        (norm.weight if rank() else norm.bias).requires_grad_(False)

    def train():
        with pytest.raises(UsageError, match="Freeze and unfreeze the same parameters on all ranks"):
            fit(tmp_path, callbacks=[At(1, freeze)])

    two_ranks.run(train)


def test_a_call_on_one_rank_is_an_error_and_no_hang(two_ranks, tmp_path):
    def call(trainer):
        if trainer.world.is_main:
            trainer.model(torch.zeros(1, 4))
        trainer.world.barrier()

    def train():
        with pytest.raises(UsageError, match="a call of the sharded model on rank 0"):
            fit(tmp_path, callbacks=[At(1, call)])

    two_ranks.run(train)


def test_a_rank_that_skips_a_block_ends_the_job_without_a_checkpoint(jobs):
    class Skips(Stack):
        def features(self, x):
            return self.blocks[0](x) if rank() else super().features(x)

    job = jobs.fork(lambda: fit("run", Skips, timeout="5 s", global_batch_size=4)).wait()
    assert 0 not in job.statuses and not list(jobs.run_dir.glob("checkpoints/step-*"))
    assert "same blocks" in job.output, job.output
