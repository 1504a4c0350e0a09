"""Parses and runs the commands that need no model: report, inspect, export, generate, download and doctor."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from dtrainer.cli import doctor, download, generate, push, self_test, weights
from dtrainer.cli.console import is_first_rank, printable, show
from dtrainer.errors import UsageError
from dtrainer.report import write_report
from dtrainer.storage import Location, Url, local_path, parse_location

TOOLS = {
    "report": "Write report.html, with the curves of one run or several.",
    "inspect": "Describe a checkpoint.",
    "export": "Write a checkpoint's weights, or a recipe's model, as safetensors.",
    "generate": "Answer a prompt with a run's language model, or chat with it.",
    "download": "Copy a run from a bucket to a local folder.",
    "doctor": "Check this machine, and the connections between a job's ranks.",
}


class _Parser(argparse.ArgumentParser):
    """Raises `UsageError` where argparse would print and exit, and prints help on rank 0 only."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    def print_help(self, file: object = None) -> None:
        if is_first_rank():
            super().print_help()


def run(command: str, arguments: Sequence[str]) -> None:
    """Run one of `TOOLS` with the arguments that follow it. Only doctor runs on every rank."""
    given = _make_parser(command).parse_args(arguments)
    if command == "doctor" and given.self_test:
        self_test.run(given.folder, given.device, given.timeout)
    elif command == "doctor":
        if isinstance(given.folder, Url):
            raise UsageError(f"{given.folder} is a URL. Add --self-test to check whether its store can hold a run.")
        doctor.examine(given.folder, given.device, given.timeout)
    elif not is_first_rank():
        return
    elif command == "report":
        show(_report(given.run_dirs))
    elif command == "download":
        show(download.download(given.source, given.folder, given.weights))
    elif command == "inspect":
        show(printable(weights.describe(given.source, given.checkpoint, given.tensors)))
    elif command == "generate":
        generate.run(
            given.source,
            given.checkpoint,
            given.prompt,
            given.system,
            given.tools,
            given.max_new_tokens,
            given.temperature,
        )
    elif given.push is not None:
        show(push.push(given.source, given.checkpoint, given.ema, given.merge, given.push, given.public))
    elif given.public:
        raise UsageError("--public is for --push. Add --push NAME.")
    else:
        show(weights.export(given.source, given.checkpoint, given.output, given.ema, given.merge))


def _make_parser(command: str) -> _Parser:
    parser = _Parser(prog=f"dtrainer {command}", description=TOOLS[command], allow_abbrev=False)
    add = parser.add_argument
    if command in ("inspect", "export", "generate"):
        kinds = (
            "A checkpoint, a run folder or a saved model."
            if command == "generate"
            else "A checkpoint, or a run folder."
        )
        add("source", type=_path, metavar="CHECKPOINT_OR_RUN_DIR", help=kinds)
        default = "the last" if command == "inspect" else "the best if there is one, else the last"
        add("--checkpoint", choices=["best", "last"], help=f"Which checkpoint of a run folder. By default {default}.")
    if command == "inspect":
        add("--tensors", action="store_true", help="Also list each tensor of the model.")
    if command == "generate":
        add("--prompt", metavar="TEXT", help="Answer this and end. Without it, each line that you type is answered.")
        add("--system", metavar="TEXT", help="The system prompt.")
        add("--tools", type=Path, metavar="FILE", help="A JSON file with the list of tools that the model may call.")
        add("--max-new-tokens", type=int, default=512, metavar="N", help="The longest answer. By default 512.")
        add("--temperature", type=float, default=0.0, help="By default 0, which takes the likeliest tokens.")
    if command == "export":
        destination = parser.add_mutually_exclusive_group()
        destination.add_argument("--push", metavar="NAME", help="Upload to this private model on the Hugging Face Hub.")
        add("--public", action="store_true", help="Let --push make a public model, or upload to one.")
        destination.add_argument(
            "--output",
            "-o",
            type=_path,
            metavar="PATH",
            help="The file to write, by default model.safetensors in the run folder. For a recipe's model, a folder.",
        )
        add(
            "--ema",
            action=argparse.BooleanOptionalAction,
            help="Write dt.EMA's averages, or the trained weights. By default the averages, if the run has them.",
        )
        add("--merge", action="store_true", help="For LoRA: write the merged model, in place of the adapter.")
    if command == "report":
        add(
            "run_dirs",
            type=_path,
            nargs="+",
            metavar="RUN_DIR",
            help="Run folders. The page is written into the first.",
        )
    if command == "download":
        add("source", type=_path, metavar="URL", help="A run folder in a bucket.")
        add("folder", type=_local_path, help="A new folder, or an earlier download of this run.")
        add("--weights", action="store_true", help="Copy checkpoints/, pretrained/ and earlier/ too.")
    if command == "doctor":
        add(
            "folder",
            type=_path,
            nargs="?",
            default=".",
            help="Where runs will be written. By default the working directory. With --self-test, it may be a URL.",
        )
        add(
            "--self-test",
            action="store_true",
            help="Train, stop and resume a small model on all ranks, and check the results and the file system.",
        )
        add(
            "--device",
            choices=["auto", "cpu", "cuda"],
            default="auto",
            help="The device to check, as in --trainer.device.",
        )
        add("--timeout", default="2 min", help='How long to wait for a rank. By default "2 min".')
    return parser


def _path(text: str, parse: Callable[[str], Location] = parse_location) -> Location:
    try:
        return parse(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None  # argparse shows only this type's message.


_local_path = functools.partial(_path, parse=local_path)


def _report(run_dirs: list[Location]) -> Location:
    try:
        return write_report(run_dirs)
    except ValueError as error:
        raise UsageError(str(error)) from None
