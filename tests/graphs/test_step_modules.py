"""Every module gives the weights and the rows of eager steps, to the bit, whether it is replayed or not."""

import inspect
import re

import pytest
from graph_runs import compare
from step_modules import MODULES

NO_LINE = ("GradientHook", "KeepsGradients", "MetricInADict")


@pytest.mark.parametrize("name", MODULES)
def test_graphs_change_nothing(gpu, tmp_path, name):
    (seen,) = gpu.run(lambda: compare(tmp_path, MODULES[name]))
    why = MODULES[name].why
    if why is None:
        assert seen["training"] >= 10 and "without CUDA graphs" not in seen["printed"], seen["printed"]
        return
    found = re.search(f"training_step runs without CUDA graphs, because it .*{why}.*", seen["printed"])
    assert found, seen["printed"]
    if name not in NO_LINE:
        line = int(re.search(r"\(step_modules.py, line (\d+)\)", found[0])[1])
        sources = [
            inspect.getsourcelines(kind)
            for kind in MODULES[name].__mro__
            if kind.__name__ in MODULES.keys() - {"Plain"}
        ]
        assert any(start <= line < start + len(lines) for lines, start in sources), found[0]


def test_there_are_thirty_unsafe_modules():
    assert sum(module.why is not None for module in MODULES.values()) >= 30
