"""A model built under `defer_init` equals one built in the ordinary way, bit for bit."""

import copy
import io

import pytest
import torch
import torchmetrics
from torch import nn

import dtrainer as dt
from dtrainer.deferred import address_of, compute, defer_init_without_drawing, is_deferred, materialize, user_attributes
from dtrainer.deferred.record import record_of

N = 160


def has_no_memory(tensor):
    return is_deferred(tensor) and record_of(tensor).memory is None


def build_both(build):
    torch.manual_seed(1)
    ordinary = build()
    state = torch.get_rng_state()
    torch.manual_seed(1)
    with dt.defer_init():
        deferred = build()
    assert torch.equal(torch.get_rng_state(), state)
    return ordinary, deferred


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape, actual.stride()) == (expected.dtype, expected.shape, expected.stride())
    assert torch.equal(actual, expected)


def tensors_of(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


def assert_same_model(deferred, ordinary):
    state, expected = torch.get_rng_state(), tensors_of(ordinary)
    for name, tensor in reversed(tensors_of(deferred).items()):
        assert_same(compute(tensor), expected[name])
    materialize(deferred)
    assert list(tensors_of(deferred)) == list(expected)
    for name, tensor in tensors_of(deferred).items():
        assert_same(tensor, expected[name])
        assert (type(tensor), tensor.requires_grad) == (type(expected[name]), expected[name].requires_grad), name
        assert vars(tensor) == vars(expected[name]) and not is_deferred(tensor)
    assert torch.equal(torch.get_rng_state(), state)


def gpt():
    from dtrainer.recipes.gpt import GPT

    return GPT()


def images():
    from dtrainer.recipes.images import ImageClassifier

    return ImageClassifier(width=32)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=300, pad_token_id=3, **sizes))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=300, n_positions=128, n_embd=128, n_layer=2, n_head=4))


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 2)


def lstm():
    return nn.LSTM(N, N)


@pytest.mark.parametrize("build", [gpt, images, llama, gpt2, encoder, lstm])
def test_models(build):
    ordinary, deferred = build_both(build)
    large = [parameter for parameter in deferred.parameters() if parameter.numel() >= 2**14]
    assert large and all(map(has_no_memory, large))
    assert_same_model(deferred, ordinary)


def linear():
    return nn.Linear(N, N).weight


def changed(change):
    def build():
        weight = linear()
        with torch.no_grad():
            change(weight)
        return weight

    return build


def assign_data(tensor, values):
    tensor.data = values
    return tensor


def set_rows(weight):
    for row in range(1500):
        weight[row % N, row // N] = row


def old_and_new():
    weight = torch.randn(N, N)
    old = weight * 2
    weight.add_(1)
    return old + weight


def input_changes_later():
    row, weight = torch.randn(N), torch.zeros(N, N)
    weight += row
    row.zero_()
    return weight


def with_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        return torch.randn(N, N) + torch.arange(N * N).view(N, N) / 7
    finally:
        torch.set_default_dtype(torch.float32)


def own_generator():
    generator = torch.Generator().manual_seed(5)
    first = torch.randn(N, N, generator=generator)
    return first + torch.empty(N, N).uniform_(generator=generator) + torch.rand(N, generator=generator)


def in_inference_mode():
    with torch.inference_mode():
        return torch.randn(N, N).t().reshape(-1).to(torch.float64)


RECORDED = {
    "data.normal_": changed(lambda weight: weight.data.normal_()),
    "data = deferred": lambda: assign_data(linear(), torch.rand(N, 2 * N, dtype=torch.float64)),
    "small.data = deferred": lambda: assign_data(nn.Parameter(torch.empty(0)), torch.rand(N, N)),
    "rows": changed(set_rows),
    "part": changed(lambda weight: weight[:, ::2].normal_()),
    "first rows": changed(lambda weight: weight[:10].zero_()),
    "indices": changed(lambda weight: weight.__setitem__([1, 5], torch.randn(N))),
    "mask": changed(lambda weight: weight.__setitem__(weight < 0, 0.5)),
    "t_": lambda: torch.randn(N, 2 * N).t_().unsqueeze_(0).normal_(),
    "trunc_normal_": changed(lambda weight: nn.init.trunc_normal_(weight, std=1.0)),
    "narrow trunc_normal_": changed(lambda weight: nn.init.trunc_normal_(weight, a=-0.1, b=0.1)),
    "orthogonal_": changed(nn.init.orthogonal_),
    "normalized": changed(lambda weight: weight.div_(weight.norm(dim=1, keepdim=True))),
    "own rows": changed(lambda weight: weight[0].add_(weight[1])),
    "old and new": old_and_new,
    "input changes later": input_changes_later,
    "default dtype": with_default_dtype,
    "own generator": own_generator,
    "inference mode": in_inference_mode,
    "legacy constructor": lambda: torch.Tensor(N, N).fill_(2),
    "like": lambda: torch.randn_like(torch.empty(N, N).t()),
    "like meta": lambda: torch.empty_like(torch.empty(N, N, device="meta"), device="cpu").normal_(),
    "cat": lambda: torch.cat([torch.ones(N, N).tril(), torch.randint(5, (2, N))]).bfloat16(),
    "bits": lambda: torch.randn(N, N).view(torch.int16)[:, 1:],
    "deepcopy": lambda: copy.deepcopy(torch.randn(N, N)[1:]).mul_(2),
    "channels_last": lambda: nn.Conv2d(64, 64, 3).to(memory_format=torch.channels_last).weight,
}


def through_numpy(weight):
    weight.detach().numpy()[0] = 7
    weight.mul_(2)


def rows_from_rows(weight):
    for row in range(1, N):
        weight[row] = weight[row - 1] * 0.5


def batch_statistics():
    norm = nn.BatchNorm1d(2**14)
    norm(torch.randn(2, 2**14))
    return norm.running_mean


def saved_and_loaded():
    torch.save(linear(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


COMPUTED = {
    "data = real": lambda: assign_data(linear(), torch.rand(3)),
    "numpy": changed(through_numpy),
    "rows from rows": changed(rows_from_rows),
    "eye_": changed(nn.init.eye_),
    "bernoulli_": changed(lambda weight: weight.bernoulli_(torch.rand(N, N))),
    "foreach": changed(lambda weight: torch._foreach_mul_([weight], 2)),
    "poisson": lambda: torch.poisson(torch.rand(N, N) * 30),
    "resize_": lambda: torch.randn(N, N).resize_(N + 1, N)[:N],
    "set_": lambda: torch.empty(0).set_(torch.randn(N, N)),
    "nonzero": lambda: (torch.randn(N, N) > 0).nonzero(),
    "tolist": lambda: torch.tensor(torch.randn(N, N)[3].tolist()),
    "list of elements": lambda: torch.tensor(list(torch.randn(N, N)[3, :2])),
    "into real": lambda: torch.zeros(N).copy_(torch.randn(N, N)[2]),
    "complex": lambda: torch.view_as_complex(torch.randn(N, N, 2)).conj() * 2,
    "sparse": lambda: torch.randn(N, N).to_sparse().to_dense(),
    "batch norm": batch_statistics,
    "pickle": saved_and_loaded,
}


@pytest.mark.parametrize("name", [*RECORDED, *COMPUTED])
def test_ways_to_initialize(name):
    ordinary, deferred = build_both({**RECORDED, **COMPUTED}[name])
    assert has_no_memory(deferred) == (name in RECORDED)
    assert_same(compute(deferred), ordinary)
    assert type(compute(deferred)) is torch.Tensor and not compute(deferred).requires_grad
    assert isinstance(deferred, nn.Parameter) == isinstance(ordinary, nn.Parameter)


class Marked(nn.Parameter):
    pass


class Custom(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(N, N, padding_idx=0), nn.Linear(N, N)
        self.head.weight = self.embedding.weight
        self.head.weight.no_decay = True
        self.head.weight.register_hook(lambda gradient: gradient * 2)
        self.frozen = nn.Linear(N, N).requires_grad_(False)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(N, N))
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(N, N))
        self.marked = Marked(torch.randn(N, N))
        self.register_buffer("table", torch.randn(N, N), persistent=False)
        self.register_buffer("first_row", self.table[0])
        self.nested = {"masks": [(torch.ones(N, N).triu(),)]}
        self.confusion = torchmetrics.ConfusionMatrix("multiclass", num_classes=N)

    def forward(self, ids):
        hidden = self.normed(self.spectral(self.frozen(self.embedding(ids))))
        return self.head(hidden @ self.table @ self.nested["masks"][0][0]).square().mean()


def test_a_custom_model_keeps_its_ties_hooks_and_attributes():
    ordinary, deferred = build_both(Custom)
    optimizer = torch.optim.SGD(deferred.parameters())
    assert user_attributes(deferred.head.weight) == {"no_decay": True}
    assert_same_model(deferred, ordinary)
    assert optimizer.param_groups[0]["params"][1] is deferred.head.weight is deferred.embedding.weight
    assert deferred.first_row.data_ptr() == deferred.table.data_ptr()
    for model in (ordinary, deferred):
        model(torch.arange(5)).backward()
    assert_same(deferred.head.weight.grad, ordinary.head.weight.grad)


def test_materialize_can_leave_the_parameters():
    _, model = build_both(Custom)
    assert has_no_memory(model.table) and has_no_memory(model.nested["masks"][0][0])
    materialize(model, parameters=False)
    model.confusion.reset()
    others = [model.table, model.nested["masks"][0][0], model.confusion.confmat]
    assert [type(tensor) for tensor in others] == [torch.Tensor] * 3 and has_no_memory(model.head.weight)


def test_a_view_of_a_parameter_still_passes_gradients_to_it():
    def build():
        layer = nn.Linear(N, N)
        layer.transposed = layer.weight.t()
        return layer

    models = build_both(build)
    materialize(models[1])
    for model in models:
        (torch.arange(float(N)) @ model.transposed).square().sum().backward()
        torch.optim.AdamW(model.parameters()).step()
    assert not is_deferred(models[1].weight)
    assert_same(models[1].transposed, models[0].transposed)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.double(),
        lambda model: model.to(torch.bfloat16),
        lambda model: nn.init.xavier_normal_(model.layers[1].linear1.weight),
        lambda model: model.load_state_dict(encoder().state_dict()),
        lambda model: model.layers[0].load_state_dict(model.layers[1].state_dict(keep_vars=True)),
        lambda model: model(torch.randn(2, 200, 128)).sum().backward(),
    ],
)
def test_changes_after_the_block(change):
    ordinary, deferred = build_both(encoder)
    for model in (ordinary, deferred):
        torch.manual_seed(2)
        change(model)
    assert has_no_memory(deferred.layers[1].linear1.weight)
    assert_same_model(deferred, ordinary)
    for actual, expected in zip(deferred.parameters(), ordinary.parameters(), strict=True):
        assert actual.grad is expected.grad is None or torch.equal(actual.grad, expected.grad)


def test_address_of_tells_which_parameters_share_memory():
    with dt.defer_init():
        first, second = linear(), linear()
        assert address_of(nn.Parameter(first)) == address_of(first) != address_of(second)
    assert address_of(first[1]) != address_of(first) and has_no_memory(first)


def test_repr_computes_nothing():
    with dt.defer_init():
        weight = linear()
    assert f"{weight}" == "DeferredTensor(size=(160, 160), dtype=torch.float32, requires_grad=True)"


def test_a_wrong_shape_is_an_error_at_once():
    with dt.defer_init(), pytest.raises(RuntimeError, match="must match"):
        torch.empty(N, N).copy_(torch.ones(3))


def test_an_ordinary_tensor_that_gets_deferred_data_after_the_block_is_an_error_until_it_is_materialized():
    ordinary, deferred = build_both(linear)
    layer = nn.Linear(1, 1)
    layer.weight.data = deferred
    with pytest.raises(RuntimeError, match=r"has no memory yet|Cannot access data pointer"):
        layer.weight.data.zero_()
    materialize(layer)
    assert_same(layer.weight, ordinary)


def test_the_block_ends_after_an_error():
    with pytest.raises(KeyError), dt.defer_init():
        raise KeyError
    assert not is_deferred(linear())


def test_without_values_draws_almost_nothing_and_trunc_normal_still_ends():
    with defer_init_without_drawing():
        huge = nn.Linear(2**20, 2**20)
        weight = nn.init.trunc_normal_(torch.empty(N, N))
    assert has_no_memory(huge.weight) and compute(weight).abs().max() <= 2
