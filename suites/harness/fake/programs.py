"""Seeded programs that use every kind of call, for running on both backends.

A program is its seed. Every rank draws the same steps from it, and its own data and order of
waiting. Values are small integers, so every backend must give exactly the same results.
"""

import random
import warnings
from collections import Counter

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import _coalescing_manager

import rankwise

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]
SHAPES = [(1,), (5,), (2, 3), (3, 1, 2), (0,), (0, 2)]
STEPS = {}
# On torch 2.10 and 2.11 gloo has no all_to_all of lists, so there is nothing to compare it with.
GLOO_HAS_ALL_TO_ALL = torch.__version__ >= "2.13"


class Step:
    def __init__(self, seed, group, device):
        self.common = random.Random(seed)
        self.own = random.Random(f"{seed}/{dist.get_rank()}")
        self.group, self.device = group, device
        self.rank, self.size = group.rank(), group.size()
        self.members = dist.get_process_group_ranks(group)
        self.dtype = self.common.choice([*FLOATS, *INTEGERS])
        self.shape = self.common.choice(SHAPES)
        self.root = self.common.choice(self.members)
        self.is_root = self.root == dist.get_rank()
        extra = ["AVG"] if self.dtype in FLOATS else ["BAND", "BOR", "BXOR"]
        self.op_name = self.common.choice(["SUM", "PRODUCT", "MIN", "MAX", *extra])
        self.op = getattr(ReduceOp, self.op_name)
        self.tag = self.common.randrange(1 << 20)
        self.options = {"group": group, "async_op": self.common.random() < 0.6}

    def tensor(self, shape=None):
        shape = torch.Size(self.shape if shape is None else shape)
        values = [self.own.randint(0, 3) for _ in range(shape.numel())]
        return torch.tensor(values).to(self.dtype).reshape(shape).to(self.device)

    def tensors(self):
        return [self.tensor() for _ in self.members]

    def whole(self, shape=None):
        rows, *rest = shape or self.shape
        return self.tensor((rows * self.size, *rest))

    def shapes(self):
        return self.common.sample(SHAPES[:4], self.common.randint(1, 3))

    def splits(self):
        """The rows that this rank sends to each rank, and gets from each."""
        rows = [[self.common.randint(0, 3) for _ in self.members] for _ in self.members]
        return rows[self.rank], [row[self.rank] for row in rows]

    def object(self):
        return {"rank": self.rank, "text": "x" * self.own.randrange(200)}

    def neighbours(self):
        shift = self.common.randrange(1, self.size)
        return self.members[(self.rank + shift) % self.size], self.members[self.rank - shift]


def step(function):
    """Register a function that makes calls, and returns (things to wait for, results)."""
    STEPS[function.__name__] = function
    return function


@step
def all_reduce(s):
    tensor = s.tensor()
    return [dist.all_reduce(tensor, s.op, **s.options)], tensor


@step
def all_reduce_transposed(s):
    tensor = s.tensor((2, 3)).t()
    return [dist.all_reduce(tensor, s.op, **s.options)], tensor


@step
def all_reduce_complex(s):
    tensor = torch.complex(s.tensor((2,)).float(), s.tensor((2,)).float())
    return [dist.all_reduce(tensor, **s.options)], tensor


@step
def all_reduce_bool(s):
    tensor = s.tensor((6,)) > 0
    op = s.common.choice([ReduceOp.MIN, ReduceOp.MAX, ReduceOp.BXOR, ReduceOp.PRODUCT])
    return [dist.all_reduce(tensor, op, **s.options)], tensor


@step
def all_reduce_sparse(s):
    tensor = (s.tensor((4, 2)).cpu().float() // 2).to_sparse(1)
    return [dist.all_reduce(tensor, **s.options)], tensor


@step
def all_reduce_coalesced(s):
    tensors = [s.tensor(shape) for shape in s.shapes()]
    return [dist.all_reduce_coalesced(tensors, s.op, **s.options)], tensors


@step
def reduce(s):
    tensor = s.tensor()
    # Gloo leaves partial sums on the other ranks.
    return [dist.reduce(tensor, s.root, s.op, **s.options)], tensor if s.is_root else None


@step
def broadcast(s):
    tensor = s.tensor()
    return [dist.broadcast(tensor, s.root, **s.options)], tensor


@step
def all_gather(s):
    outputs = s.tensors()
    return [dist.all_gather(outputs, s.tensor(), **s.options)], outputs


@step
def all_gather_into_tensor(s):
    output = s.whole()
    return [dist.all_gather_into_tensor(output, s.tensor(), **s.options)], output


@step
def all_gather_in_place(s):
    output = s.whole((2,))
    own = output[2 * s.rank : 2 * s.rank + 2]
    return [dist.all_gather_into_tensor(output, own, **s.options)], output


@step
def all_gather_coalesced(s):
    shapes = s.shapes()
    inputs, *outputs = ([s.tensor(shape) for shape in shapes] for _ in range(s.size + 1))
    return [dist.all_gather_coalesced(outputs, inputs, **s.options)], outputs


@step
def gather(s):
    outputs = s.tensors() if s.is_root else None
    return [dist.gather(s.tensor(), outputs, s.root, **s.options)], outputs


@step
def scatter(s):
    output = s.tensor()
    return [dist.scatter(output, s.tensors() if s.is_root else None, s.root, **s.options)], output


@step
def reduce_scatter(s):
    shapes = [s.common.choice(SHAPES[:4]) for _ in s.members]
    output, inputs = s.tensor(shapes[s.rank]), [s.tensor(shape) for shape in shapes]
    return [dist.reduce_scatter(output, inputs, s.op, **s.options)], output


@step
def reduce_scatter_tensor(s):
    output = s.tensor()
    return [dist.reduce_scatter_tensor(output, s.whole(), s.op, **s.options)], output


def all_to_all(s):
    outputs = s.tensors()
    return [dist.all_to_all(outputs, s.tensors(), **s.options)], outputs


if GLOO_HAS_ALL_TO_ALL:
    step(all_to_all)


@step
def all_to_all_single(s):
    output = s.whole()
    return [dist.all_to_all_single(output, s.whole(), **s.options)], output


@step
def all_to_all_uneven(s):
    sent, received = s.splits()
    output, rows = s.tensor((sum(received), 2)), s.tensor((sum(sent), 2))
    return [dist.all_to_all_single(output, rows, received, sent, **s.options)], output


@step
def barrier(s):
    return [dist.barrier(**s.options)], None


@step
def monitored_barrier(s):
    return [dist.monitored_barrier(s.group)], None


@step
def coalescing_manager(s):
    shapes, kind = s.shapes(), s.common.randrange(3)
    parts, wholes = [s.tensor(shape) for shape in shapes], [s.whole(shape) for shape in shapes]
    with _coalescing_manager(s.group, async_ops=True) as manager:
        for part, whole in zip(parts, wholes, strict=True):
            if kind == 0:
                dist.all_reduce(part, s.op, s.group)
            elif kind == 1:
                dist.all_gather_into_tensor(whole, part, s.group)
            else:
                dist.reduce_scatter_tensor(part, whole, s.op, s.group)
    return [manager], [parts, wholes]


@step
def objects(s):
    everyone, shared, share = [None] * s.size, [s.object(), s.object()], [None]
    at_root = [None] * s.size if s.is_root else None
    dist.all_gather_object(everyone, s.object(), s.group)
    dist.broadcast_object_list(shared, s.root, s.group)
    dist.gather_object(s.object(), at_root, s.root, s.group)
    dist.scatter_object_list(share, [s.object() for _ in s.members], s.root, s.group)
    return [], [everyone, shared, at_root, share]


@step
def functional_forms(s):
    op, (sent, received) = s.common.choice(["sum", "max", "min", "product"]), s.splits()
    pair = [s.tensor((2,)), s.tensor((1, 3))]
    return [], [
        functional.all_reduce(s.tensor((3,)), op, s.group),
        functional.broadcast(s.tensor((3,)), s.members.index(s.root), s.group),
        functional.all_gather_tensor(s.tensor((2, 2)), 1, s.group),
        functional.reduce_scatter_tensor(s.whole((2,)), op, 0, s.group),
        functional.all_to_all_single(s.tensor((sum(sent),)), received, sent, s.group),
        functional.all_reduce_coalesced(pair, op, s.group),
        functional.all_gather_into_tensor_coalesced(pair, s.group),
        functional.reduce_scatter_tensor_coalesced([s.whole((1,))] * 2, op, [0, 0], s.group),
    ]


@step
def tags_out_of_order(s):
    if s.size == 1:
        return [], None
    (to, origin), buffers = s.neighbours(), [s.tensor((2,)) for _ in range(4)]
    tags = [s.tag, s.tag + 1, s.tag, s.tag + 2]
    works = [dist.isend(s.tensor((2,)), to, s.group, tag) for tag in tags]
    s.own.shuffle(tags)
    works += [dist.irecv(b, origin, s.group, tag) for b, tag in zip(buffers, tags, strict=True)]
    return works, buffers


@step
def batched_ring(s):
    if s.size == 1:
        return [], None
    (to, origin), buffer = s.neighbours(), s.tensor((3,))
    batch = [
        dist.P2POp(dist.isend, s.tensor((3,)), to, s.group, s.tag),
        dist.P2POp(dist.irecv, buffer, origin, s.group, s.tag),
    ]
    s.own.shuffle(batch)
    return dist.batch_isend_irecv(batch), buffer


@step
def any_source(s):
    if not s.is_root:
        dist.send(s.tensor((2,)), s.root, s.group, s.tag)
        return [], None
    buffers = [torch.empty(2, dtype=s.dtype, device=s.device) for _ in s.members[1:]]
    arrivals = {dist.recv(buffer, None, s.group, s.tag): buffer for buffer in buffers}
    return [], [[source, arrivals[source]] for source in sorted(arrivals)]


@step
def object_relay(s):
    message = [s.object(), s.object()]
    if s.rank > 0:
        dist.recv_object_list(message, s.members[s.rank - 1], s.group)
    if s.rank < s.size - 1:
        dist.send_object_list(message, s.members[s.rank + 1], s.group)
    return [], message


# Gloo's works for the other steps have no future, or complete only inside wait().
WITH_FUTURES = {"all_reduce", "broadcast", "all_gather", "scatter", "all_to_all_uneven", "barrier"}


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, torch.Tensor):
        tensor = functional.wait_tensor(value + 0) if type(value) is not torch.Tensor else value
        return tensor.dtype, tensor.layout, tensor.shape, tensor.cpu().to_dense().tolist()
    return value


def finish(name, handle, manner):
    if handle is None:
        return None
    if name in WITH_FUTURES and manner == "future":
        return plain(handle.get_future().wait())
    if name in WITH_FUTURES and manner == "callback":
        return handle.get_future().then(lambda future: len(future.value())).wait()
    if name in WITH_FUTURES and manner == "poll":
        while not handle.is_completed():
            pass
    else:
        handle.wait()
    return None


def make_groups(seed):
    """Return the world, some random subgroups and a mesh's groups; None where not a member."""
    draw, size = random.Random(seed), dist.get_world_size()
    groups = [dist.group.WORLD] * 2
    for _ in range(3):
        members = draw.sample(range(size), draw.randint(1, size))
        group = dist.new_group(members)
        groups.append(group if dist.get_rank() in members else None)
    if size % 2 == 0:
        groups += dist.init_device_mesh("cpu", (2, size // 2)).get_all_groups()
    return groups


def run_program(seed, groups, device, length=12):
    common, own = random.Random(seed), random.Random(f"{seed}/{dist.get_rank()}")
    outputs, outstanding, futures = [], [], []
    names = list(STEPS)
    # Two steps are dealt in turn, so that a short run of seeds uses every kind on every rank.
    plan = [(names[(2 * seed + i) % len(names)], dist.group.WORLD) for i in range(2)]
    plan += [(common.choice(names), common.choice(groups)) for _ in range(length - 2)]
    common.shuffle(plan)
    for name, group in plan:
        step_seed = common.random()
        if group is None:
            continue
        handles, output = STEPS[name](Step(step_seed, group, device))
        outputs.append([name, output])
        outstanding += [(name, handle) for handle in handles]
        own.shuffle(outstanding)
        while outstanding and own.random() < 0.4:
            manner = own.choice(["wait", "future", "callback", "poll"])
            futures.append(finish(*outstanding.pop(), manner))
    for name, handle in outstanding:
        finish(name, handle, "wait")
    return plain(outputs), futures


def run_programs(seeds, device="cpu"):
    """Return, for each seed, this rank's results, its futures' values and its calls."""
    warnings.simplefilter("error")
    # Torch deprecates some of these calls, on every backend.
    warnings.simplefilter("ignore", FutureWarning)
    groups, outcomes = make_groups(seeds[0]), {}
    for seed in seeds:
        with rankwise.calls() as calls:
            outputs, futures = run_program(seed, groups, device)
        outcomes[seed] = {"outputs": outputs, "futures": futures, "calls": str(calls)}
    return outcomes


def steps_taken(outcomes):
    return Counter(name for outcome in outcomes.values() for name, _ in outcome["outputs"])
