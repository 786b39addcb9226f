"""map_batches. Functions are local, so that workers get them by value."""

import collections
import dataclasses
import time
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray.data
import torch
from ray.data import ActorPoolStrategy, TaskPoolStrategy

from benchmarks.local_ray import NODE_OPTIONS
from torchferry import Pad
from torchferry.ray import iter_torch_batches, map_batches

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.usefixtures("cluster")]


def run(fn, dataset=None, **options):
    """On tasks, which reuse a warm process. Every actor has to import torch."""
    if dataset is None:
        dataset = ray.data.from_items([{"x": 1}, {"x": 2}, {"x": 3}], override_num_blocks=1)
    return map_batches(dataset, fn, compute=TaskPoolStrategy(1), **options)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def test_a_module_runs_in_eval_mode_and_the_drivers_is_untouched():
    model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Dropout(0.9))
    x = np.random.default_rng(0).random((50, 4))
    dataset = ray.data.from_items([{"id": i, "x": row, "unused": None} for i, row in enumerate(x)])
    result = map_batches(
        dataset,
        model,
        inputs="x",
        keep="id",
        dtypes=torch.float32,
        batch_size=16,
        compute=ActorPoolStrategy(size=1),
    )
    (batch,) = iter_torch_batches(result)
    assert list(batch) == ["id", "output"]
    assert model.training
    torch.testing.assert_close(batch["output"], model[0](torch.tensor(x).float())[batch["id"]])


def test_a_class_is_loaded_once_on_its_worker():
    class Scale:
        def __init__(self, factor, *, offset):
            self.factor, self.offset, self.load = factor, offset, uuid.uuid4().hex

        def __call__(self, batch, a, *, b):
            y = batch["id"] * self.factor + self.offset + a + b
            return {"y": y, "load": self.load, "grad": torch.is_grad_enabled()}

    rows = map_batches(
        ray.data.range(64, override_num_blocks=8),
        Scale,
        batch_size=4,
        fn_constructor_args=[2],
        fn_constructor_kwargs={"offset": 100},
        fn_args=[10],
        fn_kwargs={"b": 1},
        compute=ActorPoolStrategy(size=1),
    ).take_all()
    assert sorted(row["y"] for row in rows) == [2 * i + 111 for i in range(64)]
    assert len({row["load"] for row in rows}) == 1
    assert not any(row["grad"] for row in rows)


def test_a_write_to_the_input_stays_in_the_function():
    dataset = ray.data.from_numpy(np.full((16, 4096), 10.0)).materialize()
    for _ in range(2):
        (batch,) = iter_torch_batches(run(lambda b: b["data"].sub_(1), dataset, keep="data"))
        assert (batch["output"] == 9).all()
        assert (batch["data"] == 10).all()


def test_a_reused_output_buffer_is_copied():
    buffer = torch.zeros(1, dtype=torch.int64)
    rows = run(lambda batch: buffer.copy_(batch["x"]), batch_size=1).take_all()
    assert [row["output"] for row in rows] == [1, 2, 3]


def structures():
    Pair = collections.namedtuple("Pair", "a b")
    Record = dataclasses.make_dataclass("Record", ["a", "b"])

    def generate(x):
        yield {"a": x[:2]}
        yield {"a": x[2:]}

    return {
        "tensor": (lambda x: x, {"output": 3}),
        "tuple": (lambda x: (x, -x), {"output_0": 3, "output_1": -3}),
        "list of columns": (lambda x: [x, -x], {"output_0": 3, "output_1": -3}),
        "named tuple": (lambda x: Pair(x, x.numpy()), {"a": 3, "b": 3}),
        "torch result": (lambda x: torch.eye(3).max(dim=1), {"values": 1, "indices": 2}),
        "dataclass": (lambda x: Record(x, None), {"a": 3}),
        "nested": (
            lambda x: {"a": {"b": x, "c": (torch.eye(3), "k")}},
            {"a": {"b": 3, "c": {"0": [0, 0, 1], "1": "k"}}},
        ),
        "scalars": (lambda x: {"sum": x.sum(), "n": len(x)}, {"sum": 6, "n": 3}),
        "fewer rows": (lambda x: {"a": x[x > 2], "n": 1}, {"a": 3, "n": 1}),
        "strings": (lambda x: [str(i) for i in x.tolist()], {"output": "3"}),
        "ragged": (lambda x: {"a": [torch.ones(i) for i in x]}, {"a": [1, 1, 1]}),
        "missing rows": (lambda x: {"a": [None, None, x]}, {"a": [1, 2, 3]}),
        "jagged": (
            lambda x: torch.nested.nested_tensor([torch.ones(i) for i in x], layout=torch.jagged),
            {"output": [1, 1, 1]},
        ),
        "sparse": (lambda x: torch.eye(3).to_sparse(), {"output": [0, 0, 1]}),
        "strided": (lambda x: torch.stack([x, -x]).T, {"output": [3, -3]}),
        "detections": (
            lambda x: [{"boxes": torch.ones(i - 1, 1), "n": i} for i in x],
            {"output": {"boxes": [[1], [1]], "n": 3}},
        ),
        "objects": (lambda x: {"a": [range(i) for i in x]}, {"a": range(3)}),
        "frame": (lambda x: pd.DataFrame({"a": x.numpy()}), {"a": 3}),
        "generator": (generate, {"a": 3}),
    }


@pytest.mark.parametrize("case", structures())
def test_output_structures(case):
    fn, last_row = structures()[case]
    assert plain(run(fn, inputs="x").take_all()[-1]) == last_row


def test_every_dtype_comes_back_exactly():
    names = "bool uint8 uint64 int16 float16 bfloat16 float8_e4m3fn float64 complex64 complex128"

    def columns(_):
        values = torch.tensor([[0.1, 1], [2, 0], [3, 5]], dtype=torch.float64)
        rows = {name: values.to(getattr(torch, name)) for name in names.split()}
        return rows | {f"{name} scalar": tensor[:, 0] for name, tensor in rows.items()}

    (batch,) = iter_torch_batches(run(columns))
    for name, tensor in columns(None).items():
        stored = tensor.float() if name.startswith(("bfloat", "float8")) else tensor
        torch.testing.assert_close(batch[name], stored, rtol=0, atol=0)


def test_outputs_may_differ_in_shape_between_batches():
    result = run(lambda x: {"s": {"t": torch.ones(1, x.item())}}, inputs="x", batch_size=1)
    (batch,) = iter_torch_batches(result, pad=0)
    assert torch.equal(batch["s"]["t"], torch.ones(3, 3).tril())


def test_inputs_are_padded_and_filled():
    dataset = ray.data.from_items([{"t": [1, 2], "n": None}, {"t": [3], "n": 4}])
    result = run(lambda t, n: t.sum(1) + n, dataset, inputs=["t", "n"], pad=10, fill_value=100)
    assert [row["output"] for row in result.take_all()] == [103, 17]


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda batch: 1 / 0, {"pad": 0}, r'(?s)ZeroDivisionError.*"tokens": torch.int64 \(2, 2\)'),
        (lambda batch: batch, {}, r'map_batches: batch\["tokens"\]\[1\] has shape'),
        (lambda batch: batch, {"inputs": "token"}, "no column 'token', which inputs= names"),
        (lambda batch: {"y": object()}, {"pad": 0}, r'output\["y"\] is an object'),
        (lambda batch: None, {"pad": 0}, "output is None"),
        (lambda b: {"y": torch.ones(5)}, {"pad": 0, "keep": "tokens"}, '"tokens" has 2, "y" has 5'),
        (lambda batch: [torch.ones(5)] * 2, {"pad": 0}, "For one tensor per row"),
        (lambda batch: list(batch["tokens"]), {"pad": 0}, "could be 2 rows or 2 columns"),
        (torch.nn.ReLU(), {"pad": 0}, "pass inputs="),
    ],
)
def test_errors_reach_the_driver_with_the_column(fn, options, message):
    dataset = ray.data.from_items([{"tokens": [1, 2]}, {"tokens": [3]}])
    with pytest.raises(ray.exceptions.RayTaskError, match=message):
        run(fn, dataset, **options).take_all()


def test_all_workers_number_categories_as_the_first_block_does():
    def blocks(*texts):
        columns = [pa.array(list(text)).dictionary_encode() for text in texts]
        return ray.data.from_arrow([pa.table({"c": column}) for column in columns])

    options = {"inputs": "c", "categories": "codes", "batch_size": None}
    rows = run(lambda c: c, blocks("ab", "aab"), **options).take_all()
    assert [row["output"] for row in rows] == [0, 1, 0, 0, 1]
    with pytest.raises(ray.exceptions.RayTaskError, match="other categories in one block"):
        run(lambda c: c, blocks("ab", "ba"), **options).take_all()


def test_inputs_may_be_stacks_and_fields_beside_a_column():
    dataset = ray.data.from_items([{"a": 1, "b": 2, "l": [7, 8]}, {"a": 3, "b": 4, "l": [9]}])
    options = {"stack": {"x": ["a", "b"]}, "pad": {"l": Pad(lengths="n")}}
    rows = run(lambda x, n: x.sum(1) * n, dataset, inputs=["x", "n"], **options).take_all()
    assert [row["output"] for row in rows] == [6, 7]


def test_bad_arguments_are_refused_at_once():
    dataset = ray.data.range(1)
    with pytest.raises(TypeError, match="not a ray.data.Dataset"):
        map_batches([], abs)
    with pytest.raises(TypeError, match="not callable"):
        map_batches(dataset, "model")
    with pytest.raises(TypeError, match="batch_format"):
        map_batches(dataset, abs, batch_format="numpy")
    with pytest.raises(ValueError, match="not a class"):
        map_batches(dataset, abs, fn_constructor_args=[1])


def test_every_row_arrives_once_when_a_node_is_lost(cluster, tmp_path):
    options = NODE_OPTIONS | {"resources": {"TPU": 0, "model": 1}}
    doomed = cluster.add_node(object_store_memory=80 << 20, **options)
    doomed_id = doomed.node_id

    def double(ids):
        node = ray.get_runtime_context().get_node_id()
        if node == doomed_id and ids[0] >= 160:
            (tmp_path / "midway").touch()
            time.sleep(600)  # so that the node dies with this batch in hand
        return {"double": 2 * ids, "node": node}

    dataset = ray.data.range(400, override_num_blocks=20)
    result = map_batches(
        dataset,
        double,
        inputs="id",
        keep="id",
        batch_size=10,
        resources={"model": 1},
        compute=ActorPoolStrategy(size=1),
    )
    batches = iter(iter_torch_batches(result, batch_size=15))
    try:
        arrived = [next(batches) for _ in range(4)]
        deadline = time.monotonic() + 120
        while not (tmp_path / "midway").exists():
            assert time.monotonic() < deadline
            time.sleep(0.1)
        cluster.remove_node(doomed, allow_graceful=False)
        cluster.add_node(object_store_memory=80 << 20, **options)
        arrived.extend(batches)
    finally:
        for node in list(cluster.worker_nodes):
            cluster.remove_node(node)

    ids, doubles = (torch.cat([batch[name] for batch in arrived]) for name in ("id", "double"))
    assert sorted(ids.tolist()) == list(range(400))
    assert torch.equal(doubles, 2 * ids)
    assert len({node for batch in arrived for node in batch["node"]}) == 2
