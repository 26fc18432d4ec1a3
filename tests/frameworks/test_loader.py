"""What a Loader yields, and where it stands, in a plain loop."""

import collections
import copy
import gc
import itertools
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchdata.stateful_dataloader import StatefulDataLoader

import towerfeed
from tests import documents, streams
from towerfeed.torch import Loader

pytestmark = pytest.mark.filterwarnings("ignore:A batch of", "ignore:torch.distributed is disabled")
Pair = collections.namedtuple("Pair", "left right")

PIPELINES = {
    "shuffled": lambda numbers: streams.ids(numbers(17)).shuffle().batch(4),
    "filtered": lambda numbers: streams.ids(numbers(17)).shuffle().filter(lambda n: n % 3, numpy=True).batch(4),
    "blocks": lambda numbers: streams.ids(numbers(17)).shuffle_examples(6).batch(4),
    "taken": lambda numbers: streams.ids(numbers(17)).shuffle().repeat().take(22).batch(4),
    "mixed": lambda numbers: towerfeed.mix(
        [streams.ids(numbers(17)).shuffle(), streams.ids(numbers(41)).map(lambda n: -n, numpy=True)], [2, 1]
    ).batch(4),
}


@pytest.fixture(params=PIPELINES)
def pipeline(request, numbers):
    return PIPELINES[request.param](numbers)


@pytest.fixture
def shuffled(numbers):
    return PIPELINES["shuffled"](numbers)


def epochs_of(service, pipeline, count=3):
    epochs = [[] for _ in range(count)]
    for batch in service.feed(pipeline, epochs=count):
        epochs[batch.epoch].append(batch.data[batch.mask].tolist())
    return epochs


def lists(batches):
    return [batch.tolist() for batch in batches]


def test_it_yields_plain_tensors_and_text_without_padding(in_process, numbers):
    def example(record):
        return {"id": int(record), "pair": (np.ones(2, np.float32), [record, "é".encode()]), "name": record}

    loader = Loader(in_process, towerfeed.read_tfrecords(numbers(17)).map(example, numpy=True).batch(5))
    *_, last = loader
    assert (type(last), type(last["pair"])) == (dict, tuple)
    assert (last["id"].tolist(), last["name"], last["pair"][1]) == ([15, 16], ["15", "16"], [["15", "é"], ["16", "é"]])
    assert last["pair"][0].mul_(2).tolist() == [[2, 2], [2, 2]]
    assert (loader.rows, loader.weight, loader.batch.step, loader.batch.mask.tolist()) == (2, 1, 3, [True, True])
    assert (len(loader), loader.examples_per_epoch, loader.stats().examples >= 17) == (4, 17, True)


def test_bytes_that_are_not_text_are_named(in_process, numbers):
    pipeline = streams.ids(numbers(17)).map(lambda n: {"jpeg": b"\xff\xd8" if n > 3 else b"a"}, numpy=True).batch(4)
    batches = iter(Loader(in_process, pipeline))
    assert next(batches) == {"jpeg": ["a"] * 4}
    with pytest.raises(towerfeed.PipelineError, match=r"element\['jpeg'\] is not UTF-8.*np.frombuffer"):
        next(batches)


def test_each_iteration_gives_the_rest_of_an_epoch(in_process, pipeline):
    expected, loader = epochs_of(in_process, pipeline), Loader(in_process, pipeline)
    assert lists(loader) == expected[0]
    assert next(iter(loader)).tolist() == expected[1][0]
    assert (loader.epoch, lists(loader), lists(loader), loader.epoch) == (1, expected[1][1:], expected[2], 3)


def test_a_state_from_any_step_resumes_after_it(in_process, pipeline):
    loader = Loader(in_process, pipeline)
    states, batches = [loader.state_dict()], []
    for _ in range(2):
        for batch in loader:
            batches.append(batch.tolist())
            states.append(loader.state_dict())
    assert all(state.keys() == {"state"} for state in states)
    for step, state in enumerate(states[:-1]):
        for resumed in (Loader(in_process, pipeline), loader):
            resumed.load_state_dict(state)
            assert resumed.state_dict() == state
            assert [batch.tolist() for _ in range(resumed.epoch, 2) for batch in resumed] == batches[step:]


def test_a_running_iteration_follows_a_loaded_state(in_process, shuffled):
    expected, loader = epochs_of(in_process, shuffled)[0], Loader(in_process, shuffled)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    next(batches), next(batches)
    loader.load_state_dict(state)
    assert lists(batches) == expected[1:]


def test_a_feeds_state_resumes_a_loader_and_the_reverse(in_process, shuffled):
    batches = list(in_process.feed(shuffled))
    loader = Loader(in_process, shuffled, resume=batches[1].state)
    assert next(iter(loader)).tolist() == batches[2].data.tolist()
    assert next(in_process.feed(shuffled, resume=loader.state_dict()["state"])).state == batches[3].state


@pytest.mark.parametrize("state", [None, {}, {"model": 1}, {"state": "run.pt"}, {"state": None}])
def test_anything_else_is_not_taken_for_the_start(in_process, shuffled, state):
    with pytest.raises(towerfeed.StateError, match="This is not a"):
        Loader(in_process, shuffled).load_state_dict(state)


def test_the_state_survives_a_distributed_checkpoint(in_process, pipeline, tmp_path):
    loader, expected = Loader(in_process, pipeline), epochs_of(in_process, pipeline)[0]
    for step, _ in enumerate(loader, 1):
        dcp.save({"input": loader}, checkpoint_id=tmp_path / str(step))
    for step in range(1, len(expected)):
        dcp.load({"input": (resumed := Loader(in_process, pipeline))}, checkpoint_id=tmp_path / str(step))
        assert lists(resumed) == expected[step:]


def test_so_does_a_feeds_own_state(in_process, pipeline, tmp_path):
    states = [batch.state for batch in in_process.feed(pipeline)]
    for step, state in enumerate(states):
        dcp.save({"input": state}, checkpoint_id=tmp_path / str(step))
        for template in states:
            dcp.load(loaded := {"input": copy.deepcopy(template)}, checkpoint_id=tmp_path / str(step))
            assert loaded["input"] == state


def test_the_state_survives_a_stateful_dataloader(in_process, pipeline, tmp_path):
    def wrapped():
        return StatefulDataLoader(Loader(in_process, pipeline), batch_size=None)

    expected, loader = epochs_of(in_process, pipeline), wrapped()
    for step, _ in enumerate(loader, 1):
        dcp.save({"input": loader}, checkpoint_id=tmp_path / str(step))
    for step in range(1, len(expected[0])):
        dcp.load({"input": (resumed := wrapped())}, checkpoint_id=tmp_path / str(step))
        assert [lists(resumed), lists(resumed)] == [expected[0][step:], expected[1]]
    (resumed := wrapped()).load_state_dict(loader.state_dict())
    assert lists(resumed) == expected[1]


def test_set_epoch_gives_that_whole_epoch(in_process, pipeline):
    expected, loader = epochs_of(in_process, pipeline, 4), Loader(in_process, pipeline)
    for epoch in (2, 3, 3, 0, 1, 3):
        loader.set_epoch(epoch)
        assert next(iter(loader)).tolist() == expected[epoch][0]
        loader.set_epoch(epoch)
        assert (lists(loader), loader.batch.epoch) == (expected[epoch], epoch)


def test_set_epoch_rewinds_a_mix_whose_epoch_source_has_given_nothing_yet(in_process):
    pipeline = towerfeed.mix([towerfeed.range(2), towerfeed.range(100)], [1, 9], epoch=0, by="records").batch(2)
    expected = epochs_of(in_process, pipeline, 2)
    with Loader(in_process, pipeline) as loader:
        for epoch in (0, 1):
            loader.set_epoch(epoch)
            next(iter(loader))
            loader.set_epoch(epoch)
            assert lists(loader) == expected[epoch]


def rare_epoch_source(weights):
    sources = {"rare": towerfeed.range(2), "common": towerfeed.range(100)}
    return towerfeed.mix(sources, weights, epoch="rare", by="records").batch(1)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_set_epoch_rewinds_a_mix_from_any_place_in_its_schedule(in_process, is_loaded):
    pipeline = rare_epoch_source([1, 9])
    expected = epochs_of(in_process, pipeline, 2)[1]
    for steps in range(1, 12):
        with Loader(in_process, pipeline) as first, Loader(in_process, pipeline) as second:
            lists(first)
            second.load_state_dict(first.state_dict())
            loader = second if is_loaded else first
            assert len(list(itertools.islice(loader, steps))) == steps
            loader.set_epoch(1)
            assert lists(loader) == expected


def test_a_loop_that_stores_its_own_epoch_resumes_at_an_epochs_end_with_other_weights(in_process):
    with Loader(in_process, rare_epoch_source([1, 1])) as loader:
        lists(loader)
        saved = loader.state_dict()
    changed = rare_epoch_source([1, 9])
    with in_process.feed(changed, resume=saved["state"], epochs=2, allow_changes=True) as feed:
        expected = [batch.data.tolist() for batch in feed]
    with Loader(in_process, changed, allow_changes=True) as loader:
        loader.load_state_dict(saved)
        loader.set_epoch(0)
        assert lists(loader) == []
        loader.set_epoch(1)
        assert lists(loader) == expected


def test_a_loop_that_stores_its_own_epoch_resumes_from_any_step(in_process, pipeline):
    def run(loader, first_epoch):
        for epoch in range(first_epoch, 2):
            loader.set_epoch(epoch)
            yield from ((epoch, batch.tolist(), loader.state_dict()) for batch in loader)

    steps = list(run(Loader(in_process, pipeline), 0))
    for step, (epoch, _, state) in enumerate(steps, 1):
        (resumed := Loader(in_process, pipeline)).load_state_dict(state)
        assert list(run(resumed, epoch)) == steps[step:]
    resumed.load_state_dict(steps[-2][2])
    with pytest.raises(towerfeed.UsageError, match=r"in epoch 1, and set_epoch\(0\).*loader.epoch"):
        resumed.set_epoch(0)


def test_set_epoch_leaves_an_endless_stream_alone(in_process, numbers):
    loader, seen = Loader(in_process, streams.ids(numbers(17)).repeat().batch(4)), []
    for epoch in range(3):
        loader.set_epoch(epoch)
        seen += next(iter(loader)).tolist()
    assert seen == list(range(12))
    with pytest.raises(TypeError, match="has no end"):
        len(loader)
    assert loader and loader.examples_per_epoch is None


def test_rewind_gives_the_first_epoch_each_time(in_process, pipeline):
    expected, loader = epochs_of(in_process, pipeline)[0], Loader(in_process, pipeline, rewind=True)
    assert lists(loader) == expected
    next(iter(loader))
    loader.set_epoch(2)
    assert lists(loader) == lists(loader) == expected


def test_a_loader_that_has_run_out_warns(in_process, shuffled):
    loader = Loader(in_process, shuffled, epochs=1)
    assert len(list(loader)) == 4 + 1
    with pytest.warns(UserWarning, match="no epoch left"):
        assert not list(loader)


def test_collate_fn_gets_the_examples_as_the_pipeline_made_them(in_process, numbers):
    def example(n):
        return {"id": n, "grid": np.full((n % 3, n % 2 + 1), n), "words": np.array([b"a"] * (n % 3), object)}

    def collate(examples):
        seen.extend(examples)
        return Pair([torch.stack([one["id"] for one in examples])], {"count": torch.tensor(len(examples))})

    seen, pipeline = [], streams.ids(numbers(17)).map(example, numpy=True).shuffle_examples(8).padded_batch(5)
    batches = list(Loader(in_process, pipeline, collate_fn=collate, device="meta"))
    assert [batch.left[0].shape[0] for batch in batches] == [5, 5, 5, 2]
    assert all(batch.left[0].is_meta and batch.right["count"].is_meta for batch in batches)
    assert sorted(int(one["id"]) for one in seen) == list(range(17))
    for one in seen:
        made = example(int(one["id"]))
        np.testing.assert_array_equal(one["grid"], made["grid"], strict=True)
        assert one["words"] == ["a"] * len(made["words"])


def on_ranks(service, pipeline, world_size, read):
    def run(rank):
        with Loader(service, pipeline, job="loaders", rank=rank, world_size=world_size) as loader:
            return read(loader)

    with ThreadPoolExecutor(world_size) as pool:
        return list(pool.map(run, range(world_size)))


def test_the_weights_make_the_mean_over_ranks_exact(in_process, shuffled):
    def read(loader):
        return [(batch.tolist(), loader.rows, loader.weight) for batch in loader]

    steps = list(zip(*on_ranks(in_process, shuffled, 3, read), strict=True))
    for parts, whole in zip(steps, epochs_of(in_process, shuffled)[0], strict=True):
        assert [n for values, rows, _ in parts for n in values[:rows]] == whole
        assert np.mean([np.mean(values) * weight for values, _, weight in parts]) == pytest.approx(np.mean(whole))
    assert [(len(values), rows, weight) for values, rows, weight in steps[-1]] == [(1, 1, 3), (1, 0, 0), (1, 0, 0)]


def test_a_loop_that_ignores_the_padding_is_warned(in_process, shuffled):
    with pytest.warns(UserWarning, match="Rank 1 had no example in a step.*loader.weight"):
        on_ranks(in_process, shuffled, 2, list)


def test_len_needs_no_other_rank(in_process, shuffled):
    assert len(Loader(in_process, shuffled, job="nobody else", rank=0, world_size=2, join_timeout_s=1)) == 5


def test_it_joins_the_ranks_that_are_there_when_an_iteration_starts(in_process, shuffled, monkeypatch):
    expected = epochs_of(in_process, shuffled)[0]
    with towerfeed.local(workers=0) as own:
        loader = Loader(own, shuffled)
        assert next(iter(loader)).tolist() == expected[0]
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")
        assert [batch[: loader.rows].tolist() for batch in loader] == [step[2:] for step in expected[1:]]


def test_a_loader_that_is_dropped_leaves_its_job(in_process, shuffled):
    def is_running():
        return any(job.name == "dropped" for job in in_process.status().jobs)

    loader = Loader(in_process, shuffled, job="dropped")
    next(iter(loader))
    assert is_running()
    del loader
    gc.collect()
    streams.until(lambda: not is_running())


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda loader: iter(torch.utils.data.DataLoader(loader)), "stack 1 of them.*batch_size=None"),
        (lambda loader: iter(StatefulDataLoader(loader, batch_size=8)), "stack 8 of them"),
        (pickle.dumps, "stays in its process"),
        (lambda loader: loader.weight, "not yielded a batch"),
        (lambda loader: list(zip(loader, loader, strict=True)), "newer iteration"),
        (lambda loader: (loader.close(), list(loader)), "closed"),
    ],
)
def test_a_misused_loader_says_so(in_process, shuffled, misuse, message):
    with pytest.raises(towerfeed.UsageError, match=message):
        misuse(Loader(in_process, shuffled))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 8}, r"takes no batch_size=.*\.batch\(n\)"),
        ({"towers": 2}, "one device"),
        ({"mesh": "dp"}, "must be a DeviceMesh"),
        ({"device": "gpu"}, "cannot use the device"),
    ],
)
def test_options_that_cannot_work_are_named(in_process, shuffled, options, message):
    with pytest.raises(towerfeed.UsageError, match=message):
        next(iter(Loader(in_process, shuffled, **options)))


def test_a_dataloaders_attribute_says_what_to_write(in_process, shuffled):
    with pytest.raises(AttributeError, match="examples_per_epoch"):
        len(Loader(in_process, shuffled).dataset)


def test_the_state_is_small_and_loads_with_weights_only(in_process, shuffled, tmp_path):
    loader = Loader(in_process, shuffled)
    next(iter(loader))
    torch.save({"input": loader.state_dict()}, tmp_path / "run.pt")
    assert json.loads(torch.load(tmp_path / "run.pt", weights_only=True)["input"]["state"]) == loader.batch.state


def test_a_loader_resumes_a_packed_mix_with_other_weights(in_process):
    parts = {name: documents.source(first, 30, 8).pack(8, eos=1) for name, first in (("a", 0), ("b", 100))}
    with Loader(in_process, towerfeed.mix(parts, [3, 1]).batch(4)) as loader:
        assert next(iter(loader))["segment_ids"].shape == (4, 8)
        saved = loader.state_dict()
    with Loader(in_process, towerfeed.mix(parts, [1, 3]).batch(4), allow_changes=True) as loader:
        loader.load_state_dict(saved)
        loader.set_epoch(0)
        next(iter(loader))
        assert loader.progress == dict.fromkeys(parts, towerfeed.SourceProgress(4, 32, 0))


def test_a_packed_loader_jumps_to_an_epoch(in_process):
    pipeline = documents.source(0, 30, 8).shuffle().pack(8).batch(4)
    with Loader(in_process, pipeline) as loader:
        epochs = [[batch["tokens"].tolist() for batch in loader] for _ in range(3)]
    with Loader(in_process, pipeline) as loader:
        loader.set_epoch(2)
        assert [batch["tokens"].tolist() for batch in loader] == epochs[2] != epochs[1]
