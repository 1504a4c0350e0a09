"""The MLflow logger."""

from __future__ import annotations

import contextlib
import importlib
import json
import random
import re
from collections.abc import Mapping
from typing import Any

from dtrainer.loggers.base import RunInfo
from dtrainer.loggers.library import LibraryLogger

RUN_ID_TAG = "dtrainer.run_id"
MAX_KEY_LENGTH = 250
MAX_VALUE_LENGTH = 6000
STATUS_NAMES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_MODULES_THAT_DRAW = (
    "mlflow.store.tracking.sqlalchemy_store",
    "mlflow.telemetry.client",
    "mlflow.utils.request_utils",
    "mlflow.utils.rest_utils",
    "urllib3.util.retry",
)
"""They use the global `random` on other threads, mostly for the pause before a retry."""


class MLflowLogger(LibraryLogger):
    """Logs to MLflow. `native` is the `MlflowClient`, whose methods take this logger's `run_id`.

    Args:
        experiment: The experiment's name. It is created if it does not exist.
        tracking_uri: A server or database. By default MLflow's own setting (`MLFLOW_TRACKING_URI`), and
            without that `mlflow/mlflow.db` in the run folder.
        name: The run's name. By default the name of the run folder.
        tags: Tags to set when the run is created.
    """

    def __init__(
        self,
        experiment: str = "dtrainer",
        tracking_uri: str | None = None,
        name: str | None = None,
        tags: dict[str, str] | None = None,
    ) -> None:
        super().__init__(extra="mlflow", module="mlflow")
        self.experiment = experiment
        self.tracking_uri = tracking_uri
        self.name = name
        self.tags = tags
        self._run_id: str | None = None
        self._sets_status = True

    @property
    def run_id(self) -> str | None:
        """MLflow's id for the run. Like `native`, it waits for the logger to start, and is None if `native` is."""
        return None if self.native is None else self._run_id

    def prepare(self) -> None:
        """Give MLflow a generator of its own, or a retry would shift the random numbers of a training step."""
        super().prepare()
        for name in _MODULES_THAT_DRAW:
            with contextlib.suppress(ImportError):  # mlflow-skinny has no database store.
                variables = vars(importlib.import_module(name))
                if variables.get("random") is random:
                    variables["random"] = random.Random()

    def _open(self, run: RunInfo) -> Any:
        import mlflow

        run_dir = run.run_dir.resolve()
        uri, artifact_uri = self.tracking_uri, None
        if uri is None and not mlflow.is_tracking_uri_set():
            from sqlalchemy import URL

            folder = run_dir / "mlflow"
            folder.mkdir(parents=True, exist_ok=True)
            uri = str(URL.create("sqlite", database=str(folder / "mlflow.db")))
            artifact_uri = (folder / "artifacts").as_uri()
        client = mlflow.MlflowClient(uri)
        experiment_id = self._experiment_id(client, artifact_uri)

        existing_runs = client.search_runs([experiment_id], f"tags.`{RUN_ID_TAG}` = '{run.run_id}'")
        if existing_runs:
            mlflow_run = existing_runs[0]
        else:
            # Always pass a name: MLflow would draw one from the global `random`, which training also uses.
            name = self.name or run_dir.name
            tags = {**(self.tags or {}), RUN_ID_TAG: run.run_id}
            mlflow_run = client.create_run(experiment_id, tags=tags, run_name=name)
        self._run_id = mlflow_run.info.run_id
        # `validate` and `test` must not overwrite the status and the settings of the training.
        self._sets_status = run.resumed_step is not None or not existing_runs
        if self._sets_status:
            client.update_run(self._run_id, status="RUNNING")
            _log_config(client, mlflow_run, run.config)
        return client

    def _experiment_id(self, client: Any, artifact_uri: str | None) -> str:
        """Return the experiment's id, and create the experiment if it does not exist."""
        from mlflow.exceptions import MlflowException

        if client.get_experiment_by_name(self.experiment) is None:
            try:
                return client.create_experiment(self.experiment, artifact_uri)
            except MlflowException as error:
                # Another run of a sweep may have just created it.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        return client.get_experiment_by_name(self.experiment).experiment_id

    def _write(self, values: dict[str, float], step: int, time_s: float) -> None:
        from mlflow.entities import Metric

        metrics = [Metric(_valid_key(name), value, int(time_s * 1000), step) for name, value in values.items()]
        self._native.log_batch(self._run_id, metrics=metrics)

    def _write_text(self, name: str, text: str, step: int) -> None:
        self._native.log_text(self._run_id, text, f"{_valid_key(name)}/step-{step:08d}.txt")

    def _write_image(self, name: str, image: Any, step: int) -> None:
        self._native.log_image(self._run_id, image, f"{_valid_key(name)}/step-{step:08d}.png")

    def _finish(self, native: Any) -> None:
        if self._sets_status:
            native.set_terminated(self._run_id, STATUS_NAMES[self._status])


def _log_config(client: Any, mlflow_run: Any, config: Mapping[str, Any]) -> None:
    """Log the settings as params. Params are immutable, so a value that a resume changed is a tag, `changed.<name>`."""
    from mlflow.entities import Param, RunTag

    params, tags = [], []
    for name, value in config.items():
        key, tag = _valid_key(name), _valid_key(f"changed.{name}")
        text = (value if isinstance(value, str) else json.dumps(value))[:MAX_VALUE_LENGTH]
        if key not in mlflow_run.data.params:
            params.append(Param(key, text))
        elif text != mlflow_run.data.tags.get(tag, mlflow_run.data.params[key]):
            tags.append(RunTag(tag, text))
    client.log_batch(mlflow_run.info.run_id, params=params, tags=tags)


def _valid_key(name: str) -> str:
    """Make a name valid for MLflow, which rejects a whole batch if one name in it is invalid.

    A valid name has a limited length and set of characters, and is a plain relative path, unlike "../a" or "a//b".
    """
    parts = re.sub(r"[^\w.\- /]", "_", name)[: MAX_KEY_LENGTH - 1].split("/")
    return "/".join(re.sub(r"^\.|^$", "_", part) for part in parts)
