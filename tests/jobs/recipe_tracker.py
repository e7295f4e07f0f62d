"""Log to a tracker, resume, and print what it stored as JSON: recipe_tracker.py wandb|mlflow."""

import json
import struct
import sys
import time
from pathlib import Path

import rlmetrics as rlm
from tests.recipes.page import recipe

saved = {}


def first_run(logger):
    for step in (10, 20, 30):
        metrics.add({"loss": step, "won %": True, "phase": "train", "unset": None})
        logger.log(step)
        saved.setdefault("logger", logger.state_dict())
    logger.write({"eval": 1.5, "returns": [1, 2], "reward//data": 2, "/../a/": 3}, 15)


def second_run(logger):
    logger.load_state_dict(saved["logger"])
    metrics.add({"loss": -20})
    logger.log(20)


def records_in(data):
    """Wandb's file is a LevelDB log: pieces of records in blocks of 32 kB, after 7 bytes."""
    position, record = 7, b""
    while position < len(data):
        if (left := -position % 32768) < 7:
            position += left
        _, length, kind = struct.unpack_from("<IHB", data, position)
        record += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # The only piece, or the last.
            yield record
            record = b""


def read_wandb():
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(Path("wandb").glob("offline-run-*/*.wandb")):
        for record in map(Record.FromString, records_in(path.read_bytes())):
            if record.HasField("metric"):
                yield {"pattern": record.metric.glob_name, "axis": record.metric.step_metric}
            if items := record.history.item:
                yield {i.key or "/".join(i.nested_key): json.loads(i.value_json) for i in items}


metrics = rlm.Metrics()
if sys.argv[1] == "wandb":
    for train in (first_run, second_run):
        recipe("wandb", metrics=metrics, train=train, run_id="seed0")
        time.sleep(1)  # A run's folder is named by the second in which it starts.
    stored = list(read_wandb())
else:
    run_id = None
    for train in (first_run, second_run):
        names = recipe("mlflow", metrics=metrics, train=train, run_id=run_id)
        run_id = names["run"].info.run_id
    client = names["mlflow"].MlflowClient()
    stored = {
        name: sorted((point.step, point.value) for point in client.get_metric_history(run_id, name))
        for name in client.get_run(run_id).data.metrics
    }
Path("stored.json").write_text(json.dumps(stored))
