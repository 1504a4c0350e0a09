"""Rules of docs/architecture.md that import-linter cannot check. Those that it can are in pyproject.toml."""

import ast
import re
from pathlib import Path

import dtrainer as dt

PACKAGE = Path(dt.__file__).parent
TREES = {path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text("utf-8")) for path in PACKAGE.rglob("*.py")}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def files_that_import(pattern):
    return {file for file, tree in TREES.items() if any(re.match(pattern, name) for name in imports(tree))}


def test_only_the_distributed_package_imports_torch_distributed():
    files = files_that_import(r"torch\.distributed(?!.*\.record$)")
    assert {file.split("/")[0] for file in files} - {"parallel"} == {"distributed", "_compat.py", "torchrun.py"}


def test_the_core_imports_no_built_in_callback():
    assert files_that_import(r"dtrainer\.callbacks\.(?!base\.|runner\.)") == {"__init__.py"}


def test_nothing_outside_parallel_imports_a_strategys_implementation():
    files = files_that_import(r"dtrainer\.parallel\.(ddp(?!\.manual_reducer)|fsdp|full_model|\w+Strategy$)")
    assert {file.split("/")[0] for file in files} == {"parallel"}


def test_recipes_use_only_the_public_api():
    used = {name for file, tree in TREES.items() if file.startswith("recipes/") for name in imports(tree)}
    assert {name for name in used if re.match(r"dtrainer(?!\.recipes\.)", name)} == {
        "dtrainer",
        "dtrainer._compat",  # For other libraries' private names.
        "dtrainer.compiling.CompiledOrEager",
        "dtrainer.errors.UsageError",
        "dtrainer.errors.UsageTypeError",
        "dtrainer.parallel.tensor.vocabulary.VocabularyPart",
        "dtrainer.recipe_format",
        "dtrainer.shards",
    }


def test_data_seeds_metrics_fillers_and_predictions_do_not_use_the_rank_of_the_process():
    """Under tensor parallelism that would count a batch several times. They use `world.data`."""
    of_each_process = {"metrics/timer.py", "recipes/throughput.py", "train/checks.py", "train/filler_round.py"}
    found = {
        file
        for file, tree in TREES.items()
        if re.match(r"(data|metrics|train|recipes|callbacks)/|seeding", file)
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and re.search(r"world\.(rank|size|gather_to_main)$", ast.unparse(node))
    }
    assert found == of_each_process


def defined_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def used_private_names(tree):
    names = [node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    for node in ast.walk(tree):  # Text counts too, as in hasattr(x, "_a"), "_a" in vars(x) and vars(x)["_a"].
        is_attr_call = isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr")
        if is_attr_call or isinstance(node, ast.Compare | ast.Subscript):
            names += [str(child.value) for child in ast.iter_child_nodes(node) if isinstance(child, ast.Constant)]
    names += [part for name in imports(tree) for part in name.split(".")]
    return {name for name in names if re.fullmatch(r"_[a-z]\w*", name)}


def test_private_names_of_torch_and_torchmetrics_are_only_in_compat():
    """A private name that the package uses and does not define is another library's."""
    trees = {file: tree for file, tree in TREES.items() if file != "_compat.py"}
    ours = {name for tree in trees.values() for name in defined_names(tree)}
    ours.add("_compat")
    of_other_libraries = {
        "_exit",
        "_current_frames",
        "_getframe",
        "_fields",
        "_asdict",
        "_replace",
        "_actions",
    }  # Python's own, and argparse's.
    del trees["cli/typed_parser.py"]  # It has jsonargparse's.
    del trees["lightning/trainer/internals.py"]  # It has Lightning's.
    for file, tree in trees.items():
        unknown = used_private_names(tree) - ours - of_other_libraries
        assert {name for name in unknown if not name.startswith("_foreach_")} == set(), file
    assert {"_index_sampler", "_defaults", "_pytree"} <= used_private_names(TREES["_compat.py"]) - ours
