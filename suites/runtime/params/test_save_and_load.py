"""`save` is all or nothing, and `load` takes only what is whole and fits."""

import collections
import copy
import json
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh

import shardwise as sw
from shardwise.state import folder as folders
from shardwise.state import storage
from suites.runtime.devices import gpu

pytestmark = pytest.mark.ranks(2)


def plain(seed, layers=2):
    generator = torch.Generator().manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))
    for parameter in model.parameters():
        nn.init.normal_(parameter, generator=generator)
    return model


def build(seed, layers=2):
    return sw.shard_module(plain(seed, layers), device=gpu())


def stepped(model, kind=torch.optim.AdamW, **options):
    optimizer = kind(model.parameters(), **options)
    model(torch.ones(2, 4, device=gpu())).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def assert_holds(model, expected):
    torch.testing.assert_close(sw.full_state_dict(model), expected.state_dict(), rtol=0, atol=0)


def assert_opens_as(folder, seed):
    model = build(99)
    sw.load(folder, model)
    assert_holds(model, plain(seed))


def assert_refused(folder, message, kind=ValueError, **options):
    model = build(99)
    with pytest.raises(kind, match=message):
        sw.load(folder, model, **options)
    assert_holds(model, plain(99))


def on_rank0(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def save_version_1(folder, model, optimizer=None):
    dcp.save(sw.sharded_state_dict(model, optimizer), checkpoint_id=folder)


def test_a_save_replaces_an_older_checkpoint_and_nothing_else(shared_tmp_path):
    save_version_1(shared_tmp_path, build(1))
    on_rank0((shared_tmp_path / "config.json").touch)
    for seed in (2, 3):
        sw.save(shared_tmp_path, build(seed))
        assert_opens_as(shared_tmp_path, seed)
        names = sorted(path.name[:5] for path in shared_tmp_path.iterdir())
        assert names == [".meta", "confi", "save-"]


def test_a_save_removes_only_what_the_replaced_index_named(shared_tmp_path):
    def add(name):
        path = shared_tmp_path / name
        on_rank0(lambda: (path.parent.mkdir(exist_ok=True), path.touch()))
        return path

    save_version_1(shared_tmp_path, build(1))
    theirs = [add("__9_0.distcp"), add(f"save-{'0' * 32}/__0_0.distcp")]
    sw.save(shared_tmp_path, build(2))
    theirs += [add("__0_0.distcp"), add(f"{folders.read_index(shared_tmp_path).save}/notes")]
    sw.save(shared_tmp_path, build(3))
    ours = [shared_tmp_path / name for name in folders.read_index(shared_tmp_path).files]
    files = {path for path in shared_tmp_path.rglob("*") if path.is_file()}
    assert files == {shared_tmp_path / ".metadata", *ours, *theirs}


def test_a_save_refuses_a_checkpoint_that_is_not_ours(shared_tmp_path):
    def contents():
        return {path: path.is_dir() or path.read_bytes() for path in shared_tmp_path.rglob("*")}

    model = build(1)
    ours = sw.sharded_state_dict(model)
    states = {
        "other": {"ema": torch.ones(3), "loader": 5},
        "alike": {"version": 7, "model": plain(1).state_dict()},
        "beside": {**ours, "step": 3},
        "around": {"train": ours, "step": 3},
    }
    for name, state in states.items():
        dcp.save(state, checkpoint_id=shared_tmp_path / name)
    on_rank0(lambda: (shared_tmp_path / ".metadata").write_text("no checkpoint"))
    before = contents()
    for name in [*states, "."]:
        with pytest.raises(ValueError, match="would destroy it"):
            sw.save(shared_tmp_path / name, model)
    assert contents() == before


def test_a_rank_that_cannot_write_leaves_the_older_checkpoint(rank, shared_tmp_path):
    class Unpicklable(nn.Sequential):
        def get_extra_state(self):
            return lambda: None

    sw.save(shared_tmp_path, build(1))
    before = sorted(shared_tmp_path.rglob("*"))
    with pytest.raises(Exception, match="lambda"):
        sw.save(shared_tmp_path, sw.shard_module(Unpicklable(*plain(2)), device=gpu()))
    assert_opens_as(shared_tmp_path, 1)
    assert sorted(shared_tmp_path.rglob("*")) == before


@pytest.mark.ranks(2, 3, only=True)
def test_ranks_that_disagree_on_what_to_save_or_load(rank, shared_tmp_path):
    model = build(1)
    with pytest.raises(FileNotFoundError, match="not the folder that the first rank saves to"):
        sw.save(shared_tmp_path / str(rank), model)
    with pytest.raises(ValueError, match="rank 0 has no optimiser"):
        sw.save(shared_tmp_path, model, torch.optim.SGD(model.parameters()) if rank else None)
    sw.save(shared_tmp_path / "a", model)
    sw.save(shared_tmp_path / "b", build(2))
    assert_refused(shared_tmp_path / ("b" if rank else "a"), "disagree on what to load")


def test_a_save_that_another_has_overtaken_cannot_commit(rank, tmp_path):
    names = [folders.begin(tmp_path) for _ in range(2)]
    written = storage.write(tmp_path, names[1], {("version",): 2}, 0)
    folders.commit(tmp_path, names[1], storage.describe([written]), written.files)
    with pytest.raises(RuntimeError, match="Another save"):
        folders.commit(tmp_path, names[0], b"", {})
    assert folders.read_index(tmp_path).save == names[1]


@pytest.mark.parametrize("save", [sw.save, save_version_1])
def test_damage_to_any_file_is_refused(save, shared_tmp_path):
    good, bad = shared_tmp_path / "good", shared_tmp_path / "bad"
    save(good, build(1))
    rows = [half.detach().numpy().tobytes() for half in plain(1)[0].weight.chunk(2)]

    def zero_values(content):
        return content.replace(rows[0], bytes(32)).replace(rows[1], bytes(32))

    def spoil(name, change):
        shutil.rmtree(bad, ignore_errors=True)
        shutil.copytree(good, bad)
        content = change((bad / name).read_bytes())
        (bad / name).unlink() if content is None else (bad / name).write_bytes(content)

    data = [path.relative_to(good) for path in sorted(good.rglob("*.distcp"))]
    cases = [(name, change) for name in data for change in (zero_values, lambda c: c[:-9])]
    cases += [(data[-1], lambda _: None), (".metadata", lambda c: c[:-1])]
    if save is sw.save:
        cases += [(".metadata", lambda c: c.replace(b"0.bias", b"0.bies"))]
    for name, change in cases:
        on_rank0(lambda name=name, change=change: spoil(name, change))
        assert_refused(bad, "is damaged")


def test_a_file_of_another_save_is_refused(shared_tmp_path):
    for seed in (1, 2):
        sw.save(shared_tmp_path / str(seed), build(seed))
    ours, theirs = (max((shared_tmp_path / name).rglob("*.distcp")) for name in "12")
    on_rank0(lambda: shutil.copy(theirs, ours))
    assert_refused(shared_tmp_path / "1", "of another save")


@pytest.mark.parametrize("save", [sw.save, save_version_1])
def test_keys_must_be_the_models_unless_strict_is_off(save, shared_tmp_path):
    for layers, fault, unmatched in [
        (3, "2.weight is not in the module", ([], ["2.weight", "2.bias"])),
        (1, "1.weight is missing", (["1.weight", "1.bias"], [])),
    ]:
        folder = shared_tmp_path / str(layers)
        save(folder, build(1, layers))
        assert_refused(folder, fault)
        model, expected = build(2), plain(2)
        result = sw.load(folder, model, strict=False)
        assert tuple(map(sorted, result)) == tuple(map(sorted, unmatched))
        expected.load_state_dict(plain(1, layers).state_dict(), strict=False)
        assert_holds(model, expected)
    save(shared_tmp_path / "wide", sw.shard_module(nn.Sequential(nn.Linear(4, 5)), device=gpu()))
    assert_refused(shared_tmp_path / "wide", r"has shape \[5, 4\]", strict=False)
    save(shared_tmp_path / "other", sw.shard_module(nn.Linear(4, 4), device=gpu()))
    assert_refused(shared_tmp_path / "other", "0.weight is missing", strict=False)


def test_what_is_no_checkpoint(shared_tmp_path):
    assert_refused(shared_tmp_path, "no checkpoint at", FileNotFoundError)
    assert_refused("s3://bucket/step1", "is not a path")
    on_rank0(lambda: (shared_tmp_path / "notes").write_text("no weights"))
    assert_refused(shared_tmp_path / "notes", "cannot be read as a file of weights")
    dcp.save({"weight": torch.ones(2)}, checkpoint_id=shared_tmp_path)
    assert_refused(shared_tmp_path, "holds 0 states of shardwise")
    with pytest.raises(TypeError, match="the module"):
        sw.save(build(1), shared_tmp_path)


@pytest.mark.parametrize("save", [sw.save, save_version_1])
def test_the_state_of_another_optimiser_loads_nothing(save, shared_tmp_path):
    saved, model = build(1), build(2)
    save(shared_tmp_path, saved, stepped(saved))
    for kind in (torch.optim.NAdam, torch.optim.SGD):
        optimizer = kind(model.parameters(), lr=0.25)
        with pytest.raises(ValueError, match="does not fit the optimiser"):
            sw.load(shared_tmp_path, model, optimizer)
        assert_holds(model, plain(2))
        assert not optimizer.state
        assert optimizer.param_groups[0]["lr"] == 0.25


class Versioned(nn.Linear):
    """Its extra state has what torch's own flattening would lose."""

    def __init__(self, accepts=True):
        super().__init__(4, 4)
        self.accepts, self.notes = accepts, {1: [], "seen": {}, "sum": torch.zeros(2)}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes
        if not self.accepts and notes["seen"]:
            raise ValueError("unknown notes")


def with_notes(notes):
    model = Versioned()
    model.notes = notes
    return sw.shard_module(model, device=gpu())


def test_extra_state_of_version_1_opens_whole(shared_tmp_path):
    def examples(value):
        tensor = torch.full([2], value)
        return [
            {0: value, 1: {(2, 3): value}},
            {},
            {"a": {}, "b": value, "c": []},
            [{}, tensor[:1], {4: value}, [{}]],
            collections.Counter({5: value}),
        ]

    for number, (saved, fresh) in enumerate(zip(examples(1.0), examples(0.0), strict=True)):
        save_version_1(shared_tmp_path / str(number), with_notes(saved))
        model = with_notes(fresh)
        assert sw.load(shared_tmp_path / str(number), model) == ([], [])
        assert repr(model.notes) == repr(saved)


def test_extra_state_of_version_1_that_the_module_has_no_form_for(shared_tmp_path):
    save_version_1(shared_tmp_path, with_notes({"seen": {}, "best": {"loss": 1.0}}))
    model = with_notes({"seen": {}})
    sw.load(shared_tmp_path, model)
    assert model.notes == {"seen": {}, "best": {"loss": 1.0}}
    with pytest.raises(ValueError, match=r"nothing of _extra_state\.seen"):
        sw.load(shared_tmp_path, with_notes({"seen": {"a": 1}}))
    save_version_1(shared_tmp_path, with_notes({0: 1.0}))
    with pytest.raises(ValueError, match=r"whether the key of _extra_state\.0 was a number"):
        sw.load(shared_tmp_path, with_notes({}))


def test_a_programs_own_save_pretrained_is_not_refused(shared_tmp_path):
    class Pretrained(nn.Sequential):
        def save_pretrained(self):
            sw.save(shared_tmp_path, self)
            sw.load_sharded_state_dict(self, sw.sharded_state_dict(self))
            return sw.full_state_dict(self)

    def save_pretrained():
        return model.state_dict()

    model = sw.shard_module(Pretrained(*plain(1)), device=gpu())
    torch.testing.assert_close(model.save_pretrained(), plain(1).state_dict())
    torch.testing.assert_close(save_pretrained(), model.state_dict())


def test_a_module_that_refuses_its_state_on_one_rank_changes_nothing(
    rank, world_size, shared_tmp_path
):
    def versioned(seed, accepts=True):
        return sw.shard_module(plain(seed).insert(1, Versioned(accepts)), device=gpu())

    saved, model = versioned(1), versioned(2, accepts=rank != world_size - 1)
    saved[1].notes = {1: [], "seen": {"a": 1}, "sum": torch.ones(3)}
    saved_optimizer, optimizer = stepped(saved), stepped(model, lr=0.5)
    sw.save(shared_tmp_path, saved, saved_optimizer)
    before = sw.full_state_dict(model), copy.deepcopy(optimizer.state_dict())
    for load in (
        lambda: sw.load(shared_tmp_path, model, optimizer),
        lambda: sw.load_full_state_dict(model, sw.full_state_dict(saved)),
        lambda: sw.load_sharded_state_dict(
            model, sw.sharded_state_dict(saved, saved_optimizer), optimizer
        ),
    ):
        with pytest.raises(ValueError, match="unknown notes"):
            load()
        torch.testing.assert_close((sw.full_state_dict(model), optimizer.state_dict()), before)
    model[1].accepts = True
    sw.load(shared_tmp_path, model, optimizer)
    torch.testing.assert_close(sw.full_state_dict(model), sw.full_state_dict(saved))


@pytest.mark.ranks(2, 3, only=True)
def test_ranks_must_pass_one_full_state_but_keep_their_own_buffers(rank):
    model = build(3)
    with pytest.raises(ValueError, match=r"disagree on the state to load: rank 0 has 0\.weight"):
        sw.load_full_state_dict(model, plain(min(rank, 1)).state_dict())
    assert_holds(model, plain(3))

    norm = sw.shard_module(nn.BatchNorm1d(4), device=gpu())
    state = sw.full_state_dict(norm) | {"running_mean": torch.full([4], float(rank))}
    sw.load_full_state_dict(norm, state)
    assert norm.running_mean.tolist() == [rank] * 4


def test_weights_as_hugging_face_writes_a_tied_model(rank, shared_tmp_path):
    save_file = pytest.importorskip("safetensors.torch").save_file

    def tied(seed):
        model = plain(seed)
        model[1].weight = model[0].weight
        return model

    state = {key: value for key, value in tied(1).state_dict().items() if key != "1.weight"}
    state["0.mask"] = torch.ones(2)
    one, many = shared_tmp_path / "one", shared_tmp_path / "many"

    def write():
        one.mkdir(), many.mkdir()
        save_file(state, one / "model.safetensors")
        torch.save(state, one / "weights.pt")
        for key, value in state.items():
            save_file({key: value}, many / key)
        index = {"weight_map": {key: key for key in state}}
        (many / "model.safetensors.index.json").write_text(json.dumps(index))

    on_rank0(write)
    loads = [
        lambda model, path=path, **options: sw.load(path, model, **options)
        for path in (one / "model.safetensors", one / "weights.pt", one, many)
    ] + [
        lambda model, given=given, **options: sw.load_full_state_dict(model, given, **options)
        for given in (state, {} if rank else state)
    ]
    for load in loads:
        model = sw.shard_module(tied(2), device=gpu())
        with pytest.raises(ValueError, match="pass strict=False"):
            load(model)
        assert load(model, strict=False) == ([], ["0.mask"])
        assert_holds(model, tied(1))


def test_version_1_under_a_key_of_the_programs_own(shared_tmp_path):
    state = {"train": sw.sharded_state_dict(build(1)), "step": 3}
    dcp.save(state, checkpoint_id=shared_tmp_path)
    assert_opens_as(shared_tmp_path, 1)


def test_torchs_own_tools_open_a_checkpoint(shared_tmp_path, tmp_path):
    sw.save(shared_tmp_path, build(1))
    dcp_to_torch_save(shared_tmp_path, tmp_path / "whole.pt")
    torch.testing.assert_close(torch.load(tmp_path / "whole.pt")["model"], plain(1).state_dict())


@pytest.mark.ranks(3)
def test_sharded_tensors_and_tables_resume_in_one_process(rank_device, world_size, shared_tmp_path):
    def parts(seed):
        torch.manual_seed(seed)
        bags = sw.EmbeddingBags([sw.Table(name, rows=5, dim=4, features=[name]) for name in "ab"])
        return nn.ModuleDict({"dense": plain(seed), "bags": bags})

    def step(model, optimizer):
        batch = sw.JaggedBatch(["a", "b"], torch.tensor([0, 4, 1]), torch.tensor([2, 1]))
        pooled = sum(model["bags"](batch).values())
        output = model["dense"](pooled)
        output = output.full_tensor() if isinstance(output, sw.ShardedTensor) else output
        output.square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def momentum(model):
        return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    mesh, model, expected = init_device_mesh(rank_device.type, (world_size,)), parts(1), parts(1)
    model["dense"].to(rank_device)
    model["bags"] = sw.shard_embeddings(
        model["bags"], {"a": "row_wise", "b": "table_wise"}, device=rank_device
    )
    for layer, placement in zip(model["dense"], [sw.Shard(1), sw.Replicate()], strict=True):
        layer.weight = nn.Parameter(sw.distribute(layer.weight, mesh, [placement]))
    optimizer, oracle = momentum(model), momentum(expected)
    step(model, optimizer)
    step(expected, oracle)
    sw.save(shared_tmp_path, model, optimizer)
    step(expected, oracle)

    for resumed in (parts(2), model):
        optimizer = momentum(resumed)
        sw.load(shared_tmp_path, resumed, optimizer)
        step(resumed, optimizer)
        torch.testing.assert_close(sw.full_state_dict(resumed), expected.state_dict())


@pytest.mark.ranks(2, only=True)
def test_load_state_dict_refuses_another_ranks_shards(rank, shared_tmp_path):
    bags = sw.EmbeddingBags([sw.Table("a", rows=4, dim=2, features=["a"])])
    for model in (build(1), sw.shard_embeddings(bags, {"a": "row_wise"}, device=gpu())):
        before = sw.full_state_dict(model)
        torch.save(dict(model.state_dict()), shared_tmp_path / str(rank))
        dist.barrier()
        with pytest.raises(ValueError, match=r"another rank's shard.*mesh="):
            model.load_state_dict(torch.load(shared_tmp_path / str(1 - rank)))
        torch.testing.assert_close(sw.full_state_dict(model), before)
        model.load_state_dict(torch.load(shared_tmp_path / str(rank)))
        dist.barrier()
