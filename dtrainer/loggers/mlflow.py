"""Rows as the metrics of an MLflow run."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from dtrainer.loggers.base import RunInfo
from dtrainer.loggers.library import LibraryLogger

RUN_ID_TAG = "dtrainer.run_id"
MAX_KEY_LENGTH = 250
MAX_VALUE_LENGTH = 6000


class MLflowLogger(LibraryLogger):
    """Logs to MLflow. `native` is the `MlflowClient`, whose methods take this logger's `run_id`.

    Args:
        experiment: The experiment's name. It is created if need be.
        tracking_uri: A server or database. By default MLflow's own setting (`MLFLOW_TRACKING_URI`), and
            without that `mlflow/mlflow.db` in the run folder.
        name: The run's name. By default the run folder's.
        tags: Tags for a new run.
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

    @property
    def run_id(self) -> str | None:
        """MLflow's id for the run, whenever there is a `native`."""
        return None if self.native is None else self._run_id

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

        if found := client.search_runs([experiment_id], f"tags.`{RUN_ID_TAG}` = '{run.run_id}'"):
            record = found[0]
            client.update_run(record.info.run_id, status="RUNNING")
        else:
            # Given no name, MLflow draws one from the global `random`.
            name = self.name or run_dir.name
            tags = {**(self.tags or {}), RUN_ID_TAG: run.run_id}
            record = client.create_run(experiment_id, tags=tags, run_name=name)
        self._run_id = record.info.run_id
        if run.resumed_step is not None or not found:
            _log_config(client, record, run.config)
        return client

    def _experiment_id(self, client: Any, artifact_uri: str | None) -> str:
        from mlflow.exceptions import MlflowException

        if client.get_experiment_by_name(self.experiment) is None:
            try:
                return client.create_experiment(self.experiment, artifact_uri)
            except MlflowException as error:
                # The runs of a sweep all get here at once.
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        return client.get_experiment_by_name(self.experiment).experiment_id

    def _write(self, values: dict[str, float], step: int, time_s: float) -> None:
        from mlflow.entities import Metric

        metrics = [Metric(_key(name), value, int(time_s * 1000), step) for name, value in values.items()]
        self._native.log_batch(self._run_id, metrics=metrics)

    def _finish(self, native: Any) -> None:
        native.set_terminated(self._run_id)


def _log_config(client: Any, record: Any, config: Mapping[str, Any]) -> None:
    """A param cannot change, so a setting that a resume changed becomes the tag `changed.<name>`."""
    from mlflow.entities import Param, RunTag

    params, tags = [], []
    for name, value in config.items():
        key, tag = _key(name), _key(f"changed.{name}")
        text = (value if isinstance(value, str) else json.dumps(value))[:MAX_VALUE_LENGTH]
        if key not in record.data.params:
            params.append(Param(key, text))
        elif text != record.data.tags.get(tag, record.data.params[key]):
            tags.append(RunTag(tag, text))
    client.log_batch(record.info.run_id, params=params, tags=tags)


def _key(name: str) -> str:
    """MLflow refuses a whole batch for one name with other characters, or that is no plain relative path."""
    parts = re.sub(r"[^\w.\- /]", "_", name)[: MAX_KEY_LENGTH - 1].split("/")
    return "/".join(re.sub(r"^\.|^$", "_", part) for part in parts)
