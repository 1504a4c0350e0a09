"""Many fits in one process, as in k-fold, a study or a notebook."""

import copy
import gc
import pickle
import threading
import time
import weakref

import psutil
import pytest
import torch
from torch.utils.data import DataLoader
from toys import Net, Points, column, trainer, weights

import dtrainer as dt


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.slow
def test_fifty_fits_leave_nothing_behind(pools, tmp_path, size):
    def count():
        process = psutil.Process()
        return threading.active_count(), process.num_threads(), process.num_fds(), len(process.children())

    def has_grown(early, late):
        return any(after > before for before, after in zip(early, late, strict=True))

    def fit_many():
        counts, used_mib, models = [], [], []
        for fold in range(50):
            model = Net()
            model.register_buffer("ballast", torch.ones(2**18))  # 1 MiB
            workers = {"num_workers": 1, "persistent_workers": True} if fold % 10 == 0 else {}
            run = trainer(tmp_path / str(fold), max_epochs=1, callbacks=[dt.KeepBest("val_loss"), dt.EMA()])
            run.fit(model, DataLoader(Points(8), 2, **workers), DataLoader(Points(4), 2))
            models.append(weakref.ref(model))
            if fold in (9, 49):
                del model, run
                counts.append(count())
                used_mib.append(psutil.Process().memory_info().rss / 2**20)
        alive = sum(model() is not None for model in models)
        # The system still lists a thread for a moment after its join() has returned.
        (early, late), deadline_s = counts, time.monotonic() + 10
        while has_grown(early, late) and time.monotonic() < deadline_s:
            time.sleep(0.02)
            late = count()
        return early, late, used_mib, alive

    for early, late, (early_mib, late_mib), alive in pools[size].run(fit_many, timeout_s=280):
        assert not has_grown(early, late), (early, late)
        assert alive == 0 and late_mib - early_mib < 20


def test_a_finished_fit_is_freed_without_the_garbage_collector(ranks, tmp_path):
    def use_and_drop(name):
        model, data = Net(), DataLoader(Points(8), 2)
        run = trainer(tmp_path / name, max_epochs=1, callbacks=[dt.KeepBest("val_loss"), dt.EMA()], progress=True)
        run.fit(model, data, data)
        run.max_epochs = 2
        run.fit(model, data, data)
        run.validate(model, data, checkpoint="best")
        weight, (optimizer,) = next(model.parameters()), run.optimizers
        kept = {"model": model, "trainer": run, "weight": weight, "moment": optimizer.state[weight]["exp_avg"]}
        return {name: weakref.ref(each) for name, each in {**kept, "optimizer": optimizer}.items()}

    def still_alive():
        use_and_drop("first")  # The imports in a process's first fit keep their callers' frames in a cycle.
        gc.disable()
        try:
            return [name for name, reference in use_and_drop("second").items() if reference() is not None]
        finally:
            gc.enable()

    assert ranks.run(still_alive) == [[]] * ranks.size


def test_a_model_gives_its_last_trainer_while_that_is_kept(tmp_path):
    run = trainer(tmp_path, max_steps=2)
    run.fit(Net(), DataLoader(Points(8), 2))
    model = run.model
    assert model.trainer is run
    del run
    gc.collect()
    with pytest.raises(ValueError, match="after the trainer has been deleted"):
        _ = model.trainer


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_an_ema_that_is_copied_with_its_model_follows_the_copy(tmp_path, duplicate):
    model, ema = Net(), dt.EMA(0.5)
    trainer(tmp_path, max_steps=2, callbacks=[ema]).fit(model, DataLoader(Points(8), 2))
    model.load_state_dict(dt.load_weights(tmp_path, ema=False))
    model_copy, ema_copy = duplicate((model, ema))
    trained = weights(model)
    with ema.applied(model), ema_copy.applied(model_copy):
        assert torch.equal(weights(model_copy), weights(model)) and not torch.equal(weights(model), trained)


def test_one_callback_serves_several_runs(tmp_path):
    best, scores = dt.KeepBest("val_loss"), []
    for name, lr in (("good", 0.05), ("bad", 0.0)):
        trainer(tmp_path / name, max_epochs=3, callbacks=[best]).fit(Net(lr=lr), *[DataLoader(Points(16), 4)] * 2)
        scores.append(best.best_score)
    assert scores == [min(column(tmp_path / name, "val", "val_loss")) for name in ("good", "bad")]
    assert scores[0] < scores[1]


def test_an_optuna_study_with_pruning(tmp_path):
    import optuna

    class Report(dt.Callback):
        def __init__(self, trial):
            self.trial = trial

        def on_validation_end(self, trainer):
            self.trial.report(trainer.metrics["val_loss"], trainer.epoch)
            if self.trial.should_prune():
                raise optuna.TrialPruned

    def objective(trial):
        run = trainer(tmp_path / str(trial.number), max_epochs=3, callbacks=[Report(trial)])
        run.fit(Net(lr=trial.suggest_float("lr", 0.0, 0.1)), *[DataLoader(Points(16), 4)] * 2)
        return run.metrics["val_loss"]

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    for lr in (0.05, 0.0, 0.05):
        study.enqueue_trial({"lr": lr})
    study.optimize(objective, n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["COMPLETE", "PRUNED", "COMPLETE"]
    assert study.trials[0].value == study.trials[2].value


def test_a_fit_off_the_main_thread(tmp_path):
    run = trainer(tmp_path, max_steps=2)
    thread = threading.Thread(target=run.fit, args=(Net(), DataLoader(Points(8), 2)))
    thread.start()
    thread.join()
    assert run.finished
