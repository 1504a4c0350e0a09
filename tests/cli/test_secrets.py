"""No secret reaches a file, a logger or a message."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from toys import Scalar, numbers, trainer

import dtrainer as dt
from dtrainer import hyperparameters, redaction
from dtrainer.cli import resolved
from dtrainer.launch import main
from dtrainer.launch.report import write_report
from dtrainer.redaction import REDACTED, redact, redact_saved

KEY = "not-a-real-key-4711"


@dataclass
class Account:
    user: str = "nobody"


class Net(Scalar):
    def __init__(
        self,
        login: str = "",
        pin: int = 1234,
        home: Path | None = None,
        api_key: str = "built-in-4711",
        config: dict | None = None,
        source: str = "",
        pad_token: str = "PAD",
        account: Account = Account(),  # noqa: B008
    ):
        super().__init__()
        self.save_hyperparameters(ignore=["login", "pin", "home", "account"])
        if source == "refuse":
            raise ValueError(f"{login} and {api_key} are not valid")
        Net.given = login, pin, home, api_key, config, source, pad_token


class Computed(Scalar):
    PRIVATE = ("login",)

    def __init__(self, login: str = ""):
        super().__init__()
        self.save_hyperparameters(ignore=self.PRIVATE)


class Tagger(Scalar):
    def __init__(self, label2id: dict[str, int] | None = None, pool_token: str = "cls"):
        super().__init__()
        Tagger.given = label2id, pool_token


class Data(dt.DataModule):
    def train_dataloader(self):
        return numbers(4, 1)


class Remote(dt.Logger):
    def __init__(self, uri: str = ""):
        self.uri = uri

    def start(self, run):
        Path("sent.json").write_text(json.dumps(run.config))


FIT = f"--model {__name__}.Net --data {__name__}.Data --trainer.run_dir run --trainer.max_steps 1".split()


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(redaction, "_remembered", set())


@pytest.fixture
def launch(monkeypatch, capfd):
    """Runs the command line as a new process would, and returns what it printed."""

    def run(*arguments, status=0):
        redaction._remembered.clear()
        monkeypatch.setattr(sys, "orig_argv", ["dtrainer", *arguments])
        found = main(arguments)
        printed = "".join(capfd.readouterr())
        assert found == status, printed
        return printed

    return run


def files_with(text):
    return [str(path) for path in Path().rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_a_secret_is_known_by_its_name():
    names = "api_key apiKey OPENAI_API_KEY api_key_2 token hf_token use_auth_token slack_token secret client_secret"
    names += " password db_passwd aws_secret_access_key wandb_key credentials.user headers.Authorization"
    names += " gemini_key openrouter_key groq_key mistral_key db_pass db_pwd dbpassword hf_tokens jwt secret_key"
    names += " upload_token pagerdutyToken INFLUX_TOKEN image_service_token"
    assert redact(dict.fromkeys(names.split(), "X")) == dict.fromkeys(names.split(), REDACTED)
    assert redact({"a": [{"api_keys": ["X"]}], "password": 123, "model.db_password": 123}) == {
        "a": [{"api_keys": [REDACTED]}],
        "password": REDACTED,
        "model.db_password": REDACTED,
    }


@pytest.mark.parametrize("name", ["s3_key", "service_keys", "pool_token", "secret_value", "proxy_pass"])
def test_the_value_decides_under_an_ambiguous_name(name):
    made_up = ["SEKRET123456", "xy_qWeRtZuIoPaSdFgHjK", "ABCDEFGHIJKLMNOP2QRS", "0a1b2c3d-aaaa-bbbb-cccc-ddddeeeeffff"]
    for value in made_up:
        assert redact({name: value}) == {name: REDACTED}
        assert redact(f"a=1 {name}={value}") == f"a=1 {name}={REDACTED}"
    ordinary = "mean sks observation.images.cam1 ImageNet1000Classes val/top5_accuracy model.layers.0.q_proj"
    for value in [*ordinary.split(), "<|reserved_special_token_0|>", "data/0a1b2c3d4e5f6a7b/train.bin"]:
        assert redact({name: value}) == {name: value}


def test_other_settings_survive():
    names = "tokenizer pad_token eos_token eos_token_id num_key_value_heads image_key key tokens token_type author"
    settings = dict.fromkeys([*names.split(), "password_file", "api_key_env", "secretary"], "X")
    settings |= {"token": True, "api_key": None, "secret": "", "secret_bits": 8, "tool_token": "<tool>"}
    settings["texts"] = ["https://host:8080/a@b", "ssh://git@host/a", "token={token}", "{{ eos_token }}", "a: b"]
    settings["texts"] += ["data/token=bpe/train.bin", "sweeps/lr=0.1,token=cls/0", "docker://repo:tag@sha256:abc"]
    settings["texts"] += ["http://localhost:8000?u=a@b.c", "postgresql://h:5432/db?user=a@b", "Say token=YES or NO"]
    settings |= {
        "pool_token": "mean",
        "unique_token": "sks",
        "choice_token": " Yes",
        "secret_loss": "mse",
        "PWD": "/home/me",
    }
    settings |= {"label2id": {"B-PASSWORD": 1, "password": 2}, "model.label2id.B-PASSWORD": 1}
    assert redact(settings) == settings


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://me:{}@host:5432/db",
        "https:/me:{}@host",
        "https://{}@host/repo.git",
        "https://host/a?b=1&access_token={}&c=2",
        "https://host/a?X-Amz-Signature={}&c=2",
        "host=a password={} port=1",
        "+model.api_key={}",
        "unrecognized arguments: --hf-token {} --other",
        '{{"a": {{"token": "{}"}}, "b": 1}}',
        r'"{{\"token\": \"{}\"}}"',
        "{{a: 1, token: {}}}",
        "Namespace(api_key='{}', b=1)",
        "Authorization: Bearer {}",
        "X-API-Key: {}",
        "Server=h;Uid=a;Pwd={};",
        "docker://me:{}@host/repo:tag@sha256:abc",
        "url=http://host/a,password={}",
        "https://host/a?token={}",
        "--upload-token {} --pad-token pad",
    ],
)
def test_only_the_secret_in_a_text_is_replaced(form):
    assert redact(form.format("Xy1")) == form.format(REDACTED)
    assert redact(form.format(REDACTED)) == form.format(REDACTED)


@pytest.mark.parametrize(
    ("public", "path"),
    [
        ("https://hooks.slack.com/services/", "T000/B000/abcdef"),
        ("https://discord.com/api/v10/webhooks/", "123/abc-def_g"),
        ("https://acme.webhook.office.com/webhookb2/", "a-b@c-d/IncomingWebhook/e/f"),
    ],
)
def test_a_webhooks_path_is_a_secret(public, path):
    assert redact({"notify": public + path}) == {"notify": public + REDACTED}
    assert redact(f"POST {public}{path} failed") == f"POST {public}{REDACTED} failed"


def test_a_webhook_on_any_host_is_known_by_its_name():
    settings = {"webhook_url": "https://chat.example/hooks/abc", "webhook_host": "https://chat.example/"}
    assert redact(settings) == settings | {"webhook_url": REDACTED}


@pytest.mark.parametrize("password", ["a@b", "a/b", "a:b"])
def test_a_password_may_have_the_syntax_of_a_url(password):
    assert redact(f"https://me:{password}@host/a") == f"https://me:{REDACTED}@host/a"


def test_a_database_password_may_look_like_a_port():
    assert redact("postgresql://me:12/X@h") == f"postgresql://me:{REDACTED}@h"


def test_a_secret_is_no_change():
    saved = {"api_key": "old", "login": "old", "token": "old", "lr": 1, "hparams": {"secret": None, "width": 1}}
    current = {"api_key": None, "login": REDACTED, "lr": 2, "hparams": {"secret": REDACTED, "width": 2}}
    assert redact_saved(saved, current) == current | {"lr": 1, "hparams": {"secret": REDACTED, "width": 1}}


def secret_options(key):
    options = ["--model.login", key, "--model.pin=98765", "--model.home", f"/{key}", f"--model.api_key={key} a"]
    return [*options, "--model.source", f"https://me:{key}@host/a"]


def test_the_command_line_records_no_secret_and_its_config_asks_for_each(launch):
    options = [*FIT, *secret_options(KEY), "--model.config", json.dumps({"token": KEY, "size": 3})]
    options += [f"--trainer.loggers+={__name__}.Remote", "--trainer.loggers.uri", f"mysql://me:{KEY}@host"]
    printed = launch(*options) + launch(*options, "--print_config") + launch("inspect", "run") + launch("report", "run")
    assert Net.given[:5] == (KEY, 98765, Path(f"/{KEY}"), f"{KEY} a", {"token": KEY, "size": 3})
    assert KEY not in printed and "pin: 98765" not in printed
    assert files_with(KEY) == files_with("pin=98765") == files_with("pin: 98765") == []
    assert json.loads(Path("sent.json").read_text())["model.pad_token"] == "PAD"

    again = ["--config", "run/config.yaml", "--trainer.max_steps", "2"]
    names = "model.login, model.pin, model.home, model.api_key, model.config.token, model.source, trainer.loggers.uri,"
    assert names in launch(*again, status=2)
    printed = launch(*again, *secret_options("new"), "--model.config.token", "new", "--trainer.loggers.uri", "local")
    assert Net.given == (
        "new",
        98765,
        Path("/new"),
        "new a",
        {"token": "new", "size": 3},
        "https://me:new@host/a",
        "PAD",
    )
    changed = [line.split()[0] for line in printed.splitlines() if " changed from " in line]
    assert changed == ["max_steps", "total_steps"]


def test_a_default_is_neither_recorded_nor_asked_for(launch):
    launch(*FIT)
    launch("--config", "run/config.yaml", "--trainer.max_steps", "2")
    assert Net.given[:4] == ("", 1234, None, "built-in-4711")
    assert files_with("built-in-4711") == []


def test_ordinary_settings_are_saved_and_compared(launch):
    labels = {"O": 0, "B-PASSWORD": 1}
    model = ["--model", f"{__name__}.Tagger", "--model.label2id", json.dumps(labels), "--model.pool_token", "mean"]
    launch(*FIT[2:], *model)
    launch("--config", "run/config.yaml", "--trainer.max_steps", "2")
    assert Tagger.given == (labels, "mean")
    printed = launch("--config", "run/config.yaml", "--model.pool_token", "max", "--trainer.max_steps", "3")
    assert "pool_token changed from " in printed


@pytest.mark.parametrize("override", [["--model.label2id", '{"O": 0, "B": 1}'], ["--model.label2id.B", "1"]])
def test_a_placeholder_in_a_dict_of_numbers_can_be_overridden(launch, override):
    model = f"{{class_path: {__name__}.Tagger, init_args: {{label2id: {{O: 0, B: {REDACTED}}}}}}}"
    Path("saved.yaml").write_text(f"model: {model}")
    assert f"{REDACTED} for model.label2id.B," in launch(*FIT[2:], "--config", "saved.yaml", status=2)
    launch(*FIT[2:], "--config", "saved.yaml", *override)
    assert Tagger.given[0] == {"O": 0, "B": 1}


def test_the_ignored_names_may_be_computed(launch):
    launch(*FIT[2:], "--model", f"{__name__}.Computed", "--model.login", KEY)
    assert files_with(KEY) == []


@pytest.mark.parametrize(
    "options",
    [
        ["--api_key", KEY],
        ["--model.config", f'["token": "{KEY}"'],
        ["--model.source", "refuse", "--model.login", KEY, "--model.api_key", f"other-{KEY[::-1]}"],
        ["--trainer.max_steps", f"https://me:{KEY}@host"],
        ["--config", "bad.yaml"],
    ],
)
def test_an_error_repeats_no_secret(launch, options):
    Path("bad.yaml").write_text(f"model: {{init_args: {{api_key: [{KEY}]}}}}")
    printed = launch(*FIT, *options, status=2)
    assert REDACTED in printed and KEY not in printed and KEY[::-1] not in printed


def test_a_script_records_no_secret(monkeypatch):
    class Failing(dt.Logger):
        def start(self, run):
            raise OSError(f"{KEY}-1 is not valid at https://me:{KEY}@host")

    monkeypatch.setattr(sys, "orig_argv", ["train.py", "-k", f"{KEY}-1", "--login", f"{KEY}-2", "--password", KEY])
    hparams = {"api_key": f"{KEY}-1", "login": f"{KEY}-2", "sources": {f"https://me:{KEY}@host": 1}}
    with pytest.warns(UserWarning, match="is not valid") as warned:
        run = trainer("run", max_steps=1, hparams=hparams, loggers=[Failing(), Remote()])
        run.fit(model := Net(login=f"{KEY}-2", api_key=KEY), numbers(4, 1))
    assert model.hparams.api_key == KEY
    assert files_with(KEY) == [] and not any(KEY in str(each.message) for each in warned)
    assert torch.load("run/checkpoints/last.pt")["settings"]["hparams"]["model.pad_token"] == "PAD"


def test_the_secrets_in_old_launch_records_are_not_shown_or_kept(launch):
    launch(*FIT, "--model.login", "new")
    path = Path("run/launches.jsonl")
    record = json.loads(path.read_text())
    record["config"] |= {"model.api_key": KEY, "model.login": "old-login"}
    record["command"] = ["train.py", "-k", KEY, "--token", f"{KEY[::-1]}", "--model.login", "old-login"]
    path.write_text(json.dumps(record) + "\n")
    page = write_report([Path("run")])
    assert KEY not in page.read_text() and KEY[::-1] not in page.read_text()
    page.unlink()
    launch(*FIT, "--model.login", "new", "--trainer.max_steps", "2")
    assert files_with(KEY) == files_with(KEY[::-1]) == files_with("old-login") == []
    assert [json.loads(line)["step"] for line in path.read_text().splitlines()] == [0, 1]


def test_the_secrets_in_an_old_checkpoint_are_not_shown_or_copied(launch, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(resolved.secret_settings, "hide", lambda settings: settings)
        patch.setattr(hyperparameters, "redact", lambda value: value)
        launch(*FIT, "--model.api_key", KEY, "--model.login", "old-login", "--model.source", f"ftp://me:{KEY}@host")
    assert KEY.encode() in Path("run/checkpoints/last.pt").read_bytes()
    assert KEY not in launch("inspect", "run")
    printed = launch(*FIT, "--model.api_key", "", "--model.login", "new", "--trainer.max_steps", "2")
    assert KEY not in printed and "login" not in printed and "api_key" not in printed
    assert files_with(KEY) == files_with("old-login") == ["run/checkpoints/step-00000001.pt"]
