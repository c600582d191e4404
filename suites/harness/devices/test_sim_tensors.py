"""Tensors on sim, against the CPU's. The tests are ranked, to keep sim out of pytest's process."""

import copy
import io
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rankwise.devices import sim

pytestmark = pytest.mark.ranks(1, device="sim", only=True)


def assert_on_device_and_equal(actual, expected, device):
    assert actual.device == device
    torch.testing.assert_close(actual.cpu(), expected)


def test_operators_agree_with_the_cpu(rank_device):
    assert sim.register() == rank_device == torch.device("sim", 0)
    plain = torch.arange(1.0, 13.0).reshape(3, 4)
    for compute in (
        lambda x: x.t()[1:] @ x,
        lambda x: x.long() % 5 & 3,  # These pass a number on as a tensor.
        lambda x: x.half().fmod(2.5),
        lambda x: x[x > 4],
        lambda x: x[torch.tensor([2, 0])] * torch.tensor(2.0),  # CUDA takes both from the CPU.
        lambda x: torch.cat([x, x], out=x.new_empty(0)),
        lambda x: x.sort(descending=True).indices,
        lambda x: torch.complex(x, x).conj() @ torch.complex(x, x).t(),
        lambda x: x.to_sparse().add_(x.to_sparse()).to_dense(),
        lambda x: x.clone().set_(),
        lambda x: torch.func.grad(lambda y: y.sgn().sum())(x),
    ):
        assert_on_device_and_equal(compute(plain.to(rank_device)), compute(plain), rank_device)

    x = plain.to(rank_device)
    x[0].zero_()
    assert x.tolist()[0] == [0, 0, 0, 0]
    assert plain[0, 0] == 1
    assert x[1, 0].item() == 5
    assert repr(x[1]) == "tensor([5., 6., 7., 8.], device='sim:0')"
    with torch.device(rank_device), torch.autocast("cpu"):
        product = torch.ones(2, 2) @ torch.ones(2, 2)
    assert_on_device_and_equal(product, torch.full((2, 2), 2.0), rank_device)


def test_mixing_with_the_cpu_raises(rank_device):
    here, host = torch.ones(2, 2, device=rank_device), torch.ones(2, 2)
    for mix in (
        lambda: here + host,
        lambda: host @ here,
        lambda: torch.cat([here, host]),
        lambda: torch.neg(here, out=host),
        lambda: torch.tensor(1.0).add_(here.sum()),
        lambda: nn.Linear(2, 2)(here),
        lambda: host[here.long()],
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mix()
    with pytest.raises(TypeError, match="sim:0"):
        here.numpy()


def test_layers_and_optimisers_agree_with_the_cpu(rank_device):
    floats, ids = torch.randn(3, 4, 8, dtype=torch.float64), torch.tensor([[1, 1, 3], [0, 3, 4]])
    for plain, batch, optimizer_class in (
        (nn.TransformerEncoderLayer(8, 2, 16, dropout=0), floats, torch.optim.SGD),
        (nn.Sequential(nn.Conv1d(4, 2, 3), nn.BatchNorm1d(2)), floats, torch.optim.SGD),
        (nn.LSTM(8, 3), floats, torch.optim.AdamW),
        (nn.GRU(8, 3), floats, torch.optim.RMSprop),
        (nn.Embedding(5, 2, sparse=True), ids, torch.optim.SparseAdam),
        (nn.EmbeddingBag(5, 2, sparse=True), ids, torch.optim.SGD),
    ):
        moved = copy.deepcopy(plain.double()).to(rank_device)
        for model, inputs in ((plain, batch), (moved, batch.to(rank_device))):
            for _ in range(2):
                model(inputs)[0].sin().sum().backward()
            optimizer_class(model.parameters(), lr=0.1).step()
        for actual, expected in zip(moved.parameters(), plain.parameters(), strict=True):
            assert actual.grad.layout == expected.grad.layout
            assert_on_device_and_equal(
                actual.grad.to_dense(), expected.grad.to_dense(), rank_device
            )
            assert_on_device_and_equal(actual, expected, rank_device)


def test_copies_and_saved_files_stay_on_the_device(rank_device):
    plain = torch.arange(6.0)
    base = plain.to(rank_device)
    file = io.BytesIO()
    torch.save([base, base[2:]], file)

    for whole, tail in (copy.deepcopy([base, base[2:]]), torch.load(io.BytesIO(file.getvalue()))):
        assert_on_device_and_equal(whole, plain, rank_device)
        tail.zero_()
        assert whole.tolist() == [0, 1, 0, 0, 0, 0]
    assert_on_device_and_equal(pickle.loads(pickle.dumps(base)), plain, rank_device)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), map_location="cpu")[0], plain)


def test_random_numbers_follow_the_seed_and_leave_the_cpus_alone(rank_device):
    def draws(seed):
        torch.manual_seed(seed)
        return [torch.rand(4, device=rank_device).tolist() for _ in range(2)]

    assert draws(1) == draws(1) != draws(2)
    first, second = draws(1)
    assert first != second
    assert torch.equal(torch.rand(4), torch.rand(4, generator=torch.Generator().manual_seed(1)))

    # Recomputation must drop the same elements as the forward pass did.
    for reentrant in (False, True):
        x = torch.ones(64, device=rank_device, requires_grad=True)
        y = checkpoint(nn.Dropout(), x, use_reentrant=reentrant)
        y.sum().backward()
        assert 0 < y.count_nonzero() < 64
        assert torch.equal(x.grad, y)


def test_an_exception_in_any_backward_hook_reaches_the_caller(rank_device):
    def fail(*args):
        raise KeyError("from the hook")

    for attach in (
        lambda layer, y: y.register_hook(fail),
        lambda layer, y: y.grad_fn.register_hook(fail),
        lambda layer, y: y.grad_fn.register_prehook(fail),
        lambda layer, y: layer.weight.register_post_accumulate_grad_hook(fail),
        lambda layer, y: torch.autograd.graph.register_multi_grad_hook([y], fail),
    ):
        layer = nn.Linear(2, 2, device=rank_device)
        y = layer(torch.ones(2, device=rank_device))
        attach(layer, y)
        with pytest.raises(KeyError, match="from the hook"):
            y.sum().backward()

    x = torch.ones(2, device=rank_device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, fail):
        y = x.sin().sum()
    with pytest.raises(KeyError, match="from the hook"):
        torch.autograd.grad(y, x)
    layer = nn.Tanh()
    layer.register_full_backward_hook(fail)
    y, tracer = layer(x).sum(), sys.gettrace()

    def debugger(frame, event, argument):
        return debugger

    sys.settrace(debugger)
    try:
        with pytest.raises(KeyError, match="from the hook"):
            y.backward()
    finally:
        sys.settrace(tracer)
    assert torch.autograd.grad((x * 3).sum(), x)[0].tolist() == [3, 3]


def test_compiled_code_agrees_with_the_cpu(rank_device):
    def compute(x):
        return (x @ x).relu().sum()

    plain = torch.randn(3, 3, requires_grad=True)
    moved = plain.detach().to(rank_device).requires_grad_()
    compute(plain).backward()
    torch.compile(compute, backend="aot_eager", fullgraph=True)(moved).backward()
    assert_on_device_and_equal(moved.grad, plain.grad, rank_device)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_what_a_gpu_has_and_sim_lacks_is_harmless_or_says_so(rank_device):
    stream = torch.sim.Stream()
    with torch.sim.stream(stream):
        x = torch.ones(2).pin_memory().to(rank_device, non_blocking=True)
    x.record_stream(stream)
    event = stream.record_event()
    torch.sim.current_stream().wait_event(event)
    event.synchronize()
    torch.accelerator.synchronize()
    assert x.to("cpu", non_blocking=True).tolist() == [1, 1]
    assert torch.ones(2).pin_memory().is_pinned()
    assert not torch.ones(2).is_pinned()

    with pytest.warns(UserWarning, match="Disabling autocast"), torch.autocast("sim"):
        assert (x @ x).dtype == torch.float32
    with pytest.raises(NotImplementedError, match="Generator"):
        torch.Generator(rank_device)
    with pytest.raises(NotImplementedError, match="sparse_csr"):
        torch.eye(2, device=rank_device).to_sparse_csr()
