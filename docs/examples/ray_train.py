"""Pool metrics over the workers of a Ray Train job, which are torch.distributed ranks."""

import tempfile

from local_ray import local_ray

import rlmetrics as rlm


def train_loop():
    from ray import train

    comm = rlm.TorchComm()
    metrics = rlm.Metrics(comm=comm)
    metrics.add({"loss": [[1, 1, 1], [5]][comm.rank]})
    results = metrics.reduce()
    with tempfile.TemporaryDirectory() as folder:  # Ray keeps the metrics of checkpoints only.
        train.report(results, checkpoint=train.Checkpoint.from_directory(folder))


def main():
    with local_ray(), tempfile.TemporaryDirectory() as storage:
        from ray.train import RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        trainer = TorchTrainer(
            train_loop,
            scaling_config=ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.25}),
            run_config=RunConfig(storage_path=storage),
        )
        print("pooled:", trainer.fit().metrics)


if __name__ == "__main__":
    main()
