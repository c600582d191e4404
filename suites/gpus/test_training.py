"""Layers and optimisers give on a GPU what they give on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("races")


@pytest.fixture(autouse=True)
def full_precision(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def loss_of(output):
    output = output[0] if isinstance(output, tuple) else output
    return (output.float() - 0.5).square().mean()


def assert_same(ours, theirs, **tolerances):
    assert_close(ours, theirs, check_device=False, **{"rtol": 1e-4, "atol": 1e-5, **tolerances})


def gradients(module):
    return [parameter.grad.to_dense() for parameter in module.parameters()]


def floats(*shape):
    return lambda: torch.randn(shape)


def tokens():
    return torch.randint(10, (3, 4))


LAYERS = {
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), floats(5, 2, 8)),
    "convolution": (lambda: nn.Conv2d(2, 4, 3, groups=2), floats(2, 2, 6, 6)),
    "transposed": (lambda: nn.ConvTranspose1d(2, 3, 3), floats(2, 2, 6)),
    "batch norm": (lambda: nn.Sequential(nn.BatchNorm2d(2), nn.MaxPool2d(2)), floats(3, 2, 4, 4)),
    "group norm": (lambda: nn.GroupNorm(2, 4), floats(3, 4, 5)),
    "rms norm": (lambda: nn.Sequential(nn.Linear(4, 4), nn.RMSNorm(4)), floats(3, 4)),
    "lstm": (lambda: nn.LSTM(3, 4, 2, bidirectional=True), floats(5, 2, 3)),
    "gru": (lambda: nn.GRU(3, 4), floats(5, 2, 3)),
    "rnn": (lambda: nn.RNN(3, 4), floats(5, 2, 3)),
    "sparse embedding": (lambda: nn.Embedding(10, 4, sparse=True), tokens),
    "sparse bag": (lambda: nn.EmbeddingBag(10, 4, sparse=True), tokens),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_gives_the_cpus_values_and_gradients(name):
    make, make_input = LAYERS[name]
    last = torch.cuda.device_count() - 1
    reference, x = make(), make_input()
    model = copy.deepcopy(reference).cuda(last)
    for _ in range(2):
        losses = loss_of(model(x.cuda(last))), loss_of(reference(x))
        assert_same(*losses)
        for loss in losses:
            loss.backward()
    assert_same(gradients(model), gradients(reference))
    assert_same(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.AdamW, {"foreach": True}),
        (torch.optim.AdamW, {"capturable": True}),
        (torch.optim.SGD, {"fused": True}),
        (torch.optim.SparseAdam, {}),
        (torch.optim.Adagrad, {}),
    ],
)
def test_an_optimiser_takes_the_cpus_steps(optimizer, options):
    sparse = not options
    reference, x = nn.Embedding(10, 4, sparse=sparse), tokens()
    model = copy.deepcopy(reference).cuda()
    for module, rows, extra in ((model, x.cuda(), options), (reference, x, {})):
        stepper = optimizer(module.parameters(), lr=0.1, **extra)
        for _ in range(3):
            stepper.zero_grad()
            loss_of(module(rows)).backward()
            assert module.weight.grad.is_sparse == sparse
            if not sparse:
                nn.utils.clip_grad_norm_(module.parameters(), 0.1)
            stepper.step()
    assert_same(model.weight, reference.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("kind", ["plain", "causal", "mask", "learnt bias", "grouped"])
def test_attention_is_a_softmax_of_products(dtype, kind):
    heads = 2 if kind == "grouped" else 4
    shapes = [(2, 4, 5, 8), (2, heads, 5, 8), (2, heads, 5, 8), (5, 5)]
    ours = [torch.randn(shape).to("cuda", dtype).requires_grad_() for shape in shapes]
    theirs = [each.detach().cpu().double().requires_grad_() for each in ours]
    allowed = torch.ones(5, 5, dtype=torch.bool)
    allowed = allowed.tril() if kind in ("causal", "mask") else allowed
    mask = {"mask": allowed.cuda(), "learnt bias": ours[3]}.get(kind)
    output = F.scaled_dot_product_attention(
        *ours[:3], mask, is_causal=kind == "causal", enable_gqa=kind == "grouped"
    )
    key, value = (each.repeat_interleave(4 // heads, 1) for each in theirs[1:3])
    scores = theirs[0] @ key.mT / 8**0.5 + (theirs[3] if kind == "learnt bias" else 0)
    expected = scores.masked_fill(~allowed, -torch.inf).softmax(-1) @ value
    output.square().sum().backward()
    expected.square().sum().backward()
    tolerance = 0.1 if dtype == torch.bfloat16 else 1e-4
    assert_same(
        [output, *(each.grad for each in ours)],
        [expected, *(each.grad for each in theirs)],
        check_dtype=False,
        rtol=tolerance,
        atol=tolerance,
    )


def test_the_steps_of_sync_batch_norm_add_up_to_batch_norm():
    reference = nn.BatchNorm1d(3)
    nn.init.normal_(reference.weight)
    ours = copy.deepcopy(reference).cuda().requires_grad_(False)
    x, grad = torch.randn(7, 3, 2, requires_grad=True), torch.randn(7, 3, 2)
    expected = reference(x)
    expected.backward(grad)

    parts, grads = x.detach().cuda().split([2, 5]), grad.cuda().split([2, 5])
    counts = torch.tensor([4, 10], device="cuda")
    each = [torch.batch_norm_stats(part, ours.eps) for part in parts]
    means, invstds = map(torch.stack, zip(*each, strict=True))
    stats = torch.batch_norm_gather_stats_with_counts(
        parts[0], means, invstds, ours.running_mean, ours.running_var, 0.1, ours.eps, counts.float()
    )
    outputs = [torch.batch_norm_elemt(p, ours.weight, ours.bias, *stats, ours.eps) for p in parts]
    pairs = list(zip(grads, parts, strict=True))
    each = [torch.batch_norm_backward_reduce(*p, *stats, ours.weight, *[True] * 3) for p in pairs]
    *sums, weight_grad, bias_grad = map(sum, zip(*each, strict=True))
    input_grads = [
        torch.batch_norm_backward_elemt(*p, *stats, ours.weight, *sums, counts.int()) for p in pairs
    ]

    assert_same([torch.cat(outputs), torch.cat(input_grads)], [expected, x.grad])
    assert_same([weight_grad, bias_grad], gradients(reference))
    assert_same(list(ours.buffers())[:2], list(reference.buffers())[:2])


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_is_replayed_under_checkpointing(reentrant):
    x = torch.ones(1000, device="cuda", requires_grad=True)
    y = checkpoint(lambda x: F.dropout(x, 0.25) * x, x, use_reentrant=reentrant)
    F.dropout(x)
    y.sum().backward()
    assert_close(x.grad, 2 * y.detach())
    assert_close(y.unique().cpu(), torch.tensor([0, 4 / 3]))
    assert 650 < y.count_nonzero().item() < 850


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_follows_cudas_lists(dtype):
    reference, x = nn.Linear(4, 3), torch.randn(2, 4)
    model = copy.deepcopy(reference).cuda()
    with torch.autocast("cuda", dtype):
        logits = model(x.cuda())
        outputs = logits.softmax(1), logits.log_softmax(1)
        assert reference(x).dtype == torch.float32
    assert [each.dtype for each in (logits, *outputs)] == [dtype, torch.float32, torch.float32]
    loss_of(sum(outputs)).backward()
    loss_of(reference(x).softmax(1) + reference(x).log_softmax(1)).backward()
    assert_same(gradients(model), gradients(reference), rtol=0.05, atol=0.02)
    with torch.autocast("cpu", torch.bfloat16):
        assert model(x.cuda()).dtype == torch.float32


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_skips_the_step_that_overflows(fused):
    weight = nn.Parameter(torch.ones(2, device="cuda"))
    optimizer, scaler = (
        torch.optim.SGD([weight], 0.25, fused=fused),
        torch.GradScaler(init_scale=8.0),
    )
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([0.75, 0.75], 4.0)


def test_ctc_loss_takes_its_targets_from_the_cpu():
    scores, rest = torch.randn(5, 1, 3).log_softmax(2), (torch.tensor([[1, 2]]), [5], [2])
    assert_same(F.ctc_loss(scores.cuda(), *rest), F.ctc_loss(scores, *rest))


def test_an_exception_in_backward_reaches_the_caller():
    x = torch.ones(2, device="cuda", requires_grad=True)
    x.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (x * 2).sum().backward()


def test_backward_follows_a_model_across_devices_and_streams(second_gpu):
    x, side = torch.ones(3, device="cuda", requires_grad=True), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        doubled = x * 2
    torch.cuda.current_stream().wait_stream(side)
    doubled.to(second_gpu).square().sum().backward()
    assert x.grad.tolist() == [8, 8, 8]


def test_data_parallel_trains_like_one_device(second_gpu):
    reference, x = nn.Linear(4, 3), torch.randn(5, 4)
    model = nn.DataParallel(copy.deepcopy(reference).cuda(), [0, 1])
    for module in (model, reference):
        loss_of(module(x)).backward()
    assert_same(gradients(model), gradients(reference))


@pytest.mark.filterwarnings("ignore:on virtual GPUs, torch.compile")
def test_a_compiled_model_gives_the_eager_gradients():
    reference, x = nn.Sequential(nn.Linear(8, 8), nn.RMSNorm(8)), torch.randn(1, 2, 4, 8)
    model = copy.deepcopy(reference).cuda()

    def step(module, x):
        hidden = module(x)
        return loss_of(F.scaled_dot_product_attention(hidden, hidden, x))

    torch.compile(step, fullgraph=True)(model, x.cuda()).backward()
    step(reference, x).backward()
    assert_same(gradients(model), gradients(reference))


def test_a_forced_attention_kernel_refuses_what_it_cannot_take():
    query = torch.randn(1, 2, 8, 8, device="cuda")
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        F.scaled_dot_product_attention(*[query.half()] * 3, dropout_p=0.5)
        with pytest.raises(RuntimeError, match="No available kernel"):
            F.scaled_dot_product_attention(query, query, query)


def test_a_product_has_the_dtype_that_was_asked_for_under_autocast():
    ones = torch.ones(2, 2, device="cuda", dtype=torch.bfloat16)
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.mm(ones, ones, out_dtype=torch.float32).dtype == torch.float32


def test_operators_that_take_float16_only_on_cuda():
    whole = torch.arange(64.0).view(1, 4, 4, 4)
    for compute in (
        lambda x: F.avg_pool3d(x, 2),
        lambda x: F.interpolate(x, 2, mode="bilinear", antialias=True),
    ):
        results = []
        for x in (whole.cuda().half().requires_grad_(), whole.clone().requires_grad_()):
            results.append([output := compute(x), *torch.autograd.grad(output.sum(), x)])
        torch.testing.assert_close(results[0], [each.cuda().half() for each in results[1]])
