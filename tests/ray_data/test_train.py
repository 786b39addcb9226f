"""Dataset shards inside Ray Train workers."""

import json

import pyarrow.parquet as pq
import pytest

from torchferry.ray import iter_torch_batches

pytestmark = [pytest.mark.xdist_group("ray"), pytest.mark.usefixtures("cluster")]


def test_shards_cover_the_dataset_and_checkpoints_lose_no_row(tmp_path):
    import ray.data
    import ray.train
    import ray.train.torch

    def loop():
        def ids(batches):
            return [row for batch in batches for row in batch["id"].tolist()]

        rank = ray.train.get_context().get_world_rank()
        batches = iter_torch_batches(ray.train.get_dataset_shard("plain"), batch_size=8)
        epochs = [ids(batches), ids(batches)]
        devices = {str(batch["id"].device) for batch in batches}

        shard = ray.train.get_dataset_shard("resumable")
        resumable = iter(iter_torch_batches(shard, batch_size=8))
        # Up to the short last batch, after which the epoch is still open.
        seen = ids(next(resumable) for _ in range(13))
        shard.state_dict()
        files = (tmp_path / "rows" / f"rank={rank}").rglob("*.parquet")
        recorded = [row for f in files for row in pq.read_table(f)["id"].to_pylist()]
        report = {
            "epochs": epochs,
            "on_device": devices == {str(ray.train.torch.get_device())},
            "seen": seen,
            "recorded": recorded,
        }
        (tmp_path / f"{rank}.json").write_text(json.dumps(report))
        ids(resumable)

    config = ray.train.DatasetCheckpointConfig("id", checkpoint_path=str(tmp_path / "rows"))
    dataset = ray.data.range(200, override_num_blocks=4).materialize()
    ray.train.torch.TorchTrainer(
        loop,
        datasets={"plain": dataset, "resumable": dataset},
        dataset_config=ray.train.DataConfig(dataset_checkpoint_configs={"resumable": config}),
        scaling_config=ray.train.ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5}),
        run_config=ray.train.RunConfig(storage_path=str(tmp_path)),
    ).fit()

    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for epoch in range(2):
        assert sorted(row for r in reports for row in r["epochs"][epoch]) == list(range(200))
    for report in reports:
        assert report["on_device"]
        assert sorted(report["recorded"]) == sorted(report["seen"])

    # The driver has Ray Train loaded now, but is no worker.
    assert next(iter(iter_torch_batches(dataset)))["id"].is_cpu
