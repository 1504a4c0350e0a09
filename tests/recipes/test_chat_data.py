"""ChatData: its lengths, its split, its cache, its messages, and the runs of recipe format 1."""

import datetime
import json
import random
import warnings
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from tiny_transformers import CHAT_ML, END, START, byte_tokenizer, sentences, write_jsonl

from dtrainer import cli
from dtrainer.errors import UsageError
from dtrainer.module import attached_to
from dtrainer.recipes.causal_lm import ChatData
from dtrainer.recipes.hf.packing import pack


def pair(prompt, completion):
    return {"prompt": prompt, "completion": completion}


PAIRS = [pair(f"{number} {text}", text) for number, text in enumerate(sentences(200))]


def load(llama, tmp_path, source, **options):
    if isinstance(source, list):
        source = write_jsonl(tmp_path / "chat.jsonl", source)
    data = ChatData(llama, str(source), **{"val_share": 0, "cache_dir": tmp_path / "cache", **options})
    data.prepare_data()
    data.setup()
    return data


def texts(data, sequences):
    return [data.tokenizer.decode(each["input_ids"]) for each in sequences]


def in_a_run(data, max_positions=None, **attributes):
    """Set the data up as a trainer with these attributes would."""
    trainer = {"recipe_format": 2, "start_date": datetime.date.today(), "step": 0, "fitting": True, "progress": True}
    trainer |= {"world": SimpleNamespace(is_main=True), "model": SimpleNamespace(max_positions=max_positions)}
    with attached_to(SimpleNamespace(**trainer | attributes), data):
        data.prepare_data()
        data.setup()
    return data


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "is not JSON"),
        ('{"text": "a"}', r"has the keys \['text'\]; expected 'messages', or"),
        ('{"messages": 5}', "under 'messages'; expected a list of messages"),
        ('{"messages": [{"role": "cook", "content": "a"}]}', 'the role "cook"; expected one of'),
        ('{"messages": [{"role": "assistant", "content": 5}]}', "the content 5; expected text"),
        ('{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}', "the weight 0.5; expected 0 or 1"),
        ('{"messages": [{"role": "user", "content": "q"}]}', "no message of the assistant"),
        ('{"prompt": "q", "completion": " "}', "an empty answer"),
        ('{"prompt": "q", "completion": "\\ud83d"}', "unpaired surrogate"),
    ],
)
def test_a_bad_record_is_named_by_its_line(llama, tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(PAIRS[0])}\n\n{line}\n", "utf-8")
    with pytest.raises(UsageError, match=f"[Ll]ine 3 of .*a.jsonl.*{message}"):
        load(llama, tmp_path, tmp_path / "a.jsonl")


def test_a_few_records_are_left_out_and_counted_and_many_are_an_error(llama, tmp_path):
    unanswered, too_long = {"messages": [{"role": "user", "content": "q"}]}, pair("q" * 200, "a")
    records = [*PAIRS[:60], unanswered, too_long, pair("q", "a" * 200)]
    for _ in range(2):  # The second launch reads the cache.
        with pytest.warns(UserWarning, match=r"63 records. 1 were truncated to 150 tokens. 2 were left out.*Line 61"):
            data = load(llama, tmp_path, records, max_length=150)
        assert len(data.train_set) == 61
    with pytest.raises(UsageError, match=r"Line 61 .* Of 64 records in .*, 4 cannot be trained on"):
        load(llama, tmp_path, [*PAIRS[:60], *[unanswered] * 4])


def test_only_the_models_own_limit_cuts_a_conversation(llama, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [pair("q", "a" * 3000)])
    options = {"val_share": 0, "cache_dir": tmp_path / "cache"}
    data = in_a_run(ChatData(llama, path, **options), max_positions=4096)
    assert texts(data, data.train_set)[0].endswith("a" * 3000 + END)
    with pytest.warns(UserWarning, match="truncated to 2,048 tokens"):
        data = in_a_run(ChatData(llama, path, **options), max_positions=2048)
    assert len(data.train_set[0]["input_ids"]) == 2048
    with pytest.raises(UsageError, match="max_length is 4096; expected from 2 to 2048"):
        in_a_run(ChatData(llama, path, max_length=4096, **options), max_positions=2048)


def test_packed_sequences_keep_their_length_and_a_longer_conversation_has_its_own(llama, tmp_path):
    data = load(llama, tmp_path, [*PAIRS, pair("q", "a" * 1500)], packing=True)
    lengths = sorted(len(each["input_ids"]) for each in data.train_set)
    assert lengths[-1] > 1500 and lengths[-2] == 1024
    assert sum(text.count(f"{START}user") for text in texts(data, data.train_set)) == 201
    assert (
        max(len(each["input_ids"]) for each in load(llama, tmp_path, PAIRS, packing=True, packed_length=200).train_set)
        == 200
    )


def test_packing_uses_each_conversation_once_and_wastes_little():
    draw = random.Random(0)
    lengths = [draw.randint(1, 100) for _ in range(1000)]
    groups = pack(lengths, 100)
    assert sorted(index for group in groups for index in group) == list(range(1000))
    assert max(sum(lengths[index] for index in group) for group in groups) == 100
    assert len(groups) < 1.03 * sum(lengths) / 100


def test_added_or_reordered_records_move_no_record_to_the_other_side(llama, tmp_path):
    before = load(llama, tmp_path, PAIRS[:100], val_share=0.2)
    after = load(llama, tmp_path, PAIRS[::-1] + PAIRS[:100], val_share=0.2)
    assert 10 < len(before.val_set) < 30
    assert set(texts(before, before.val_set)) < set(texts(after, after.val_set))
    assert set(texts(before, before.train_set)) < set(texts(after, after.train_set))
    assert not set(texts(after, after.train_set)) & set(texts(after, after.val_set))


def test_the_sequences_of_a_split_conversation_are_held_out_together(llama, tmp_path):
    rewrites = CHAT_ML.replace("{{ m.content }}", "{{ '!' if loop.last }}{{ m.content }}")
    turns = [{"role": role, "content": "and"} for role in ("assistant", "user", "assistant")]
    records = [{"messages": [{"role": "user", "content": f"{number}?"}, *turns]} for number in range(30)]
    data = load(llama, tmp_path, records, val_share=0.3, chat_template=rewrites)
    train, val = (
        {text.replace("!", "").partition("?")[0] for text in texts(data, each)}
        for each in (data.train_set, data.val_set)
    )
    assert len(data.train_set) == 2 * len(train) and len(data.val_set) == 2 * len(val) == 60 - 2 * len(train)


def test_a_validation_file_in_the_training_folder_is_not_trained_on(llama, tmp_path):
    (tmp_path / "data").mkdir()
    write_jsonl(tmp_path / "data/a.jsonl", PAIRS[:5])
    data = load(llama, tmp_path, tmp_path / "data", val=write_jsonl(tmp_path / "data/b.jsonl", PAIRS[5:8]))
    assert (len(data.train_set), len(data.val_set)) == (5, 3)


@pytest.mark.parametrize("damage", ["zeroed", "cut", "deleted"])
def test_damaged_tokens_in_the_cache_are_made_again(llama, tmp_path, damage):
    data = load(llama, tmp_path, PAIRS[:5])
    expected = texts(data, data.train_set)
    (path,) = tmp_path.glob("cache/*/tokens.npy")
    content = path.read_bytes()
    path.unlink()
    if damage != "deleted":
        path.write_bytes(content[:-40] + bytes(40) * (damage == "zeroed"))
    data = load(llama, tmp_path, tmp_path / "chat.jsonl")
    assert texts(data, data.train_set) == expected


def test_a_template_comes_from_a_file_or_from_a_model_with_its_tokens(llama, tmp_path):
    template = "{% for m in messages %}{{ m.content }}<over>{% endfor %}"
    (tmp_path / "t.jinja").write_text(template.replace("<over>", END), "utf-8-sig")
    data = load(llama, tmp_path, [pair("q", "a")], chat_template=str(tmp_path / "t.jinja"))
    assert texts(data, data.train_set) == [f"q{END}a{END}"]

    other = byte_tokenizer(template)
    other.add_tokens(["<unused>", "<over>"], special_tokens=True)
    other.save_pretrained(tmp_path / "other")
    data = load(llama, tmp_path, [pair("q", "a")], chat_template=str(tmp_path / "other"))
    assert (len(data.tokenizer), data.tokenizer.chat_template) == (259, template)
    assert data.train_set[0]["input_ids"].tolist()[1::2] == [258, 258]
    assert set(data.stop_ids()) == set(data.used_ids()) == {258}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chat_template": "missing.jinja"}, "Cannot read the chat template"),
        ({"chat_template": "{% for m in messages %}"}, "Line 1 of chat_template is not valid Jinja"),
        ({"chat_template_kwargs": {"enable_thinkng": False}}, "'enable_thinkng', which the chat template does not use"),
    ],
)
def test_a_mistake_in_the_templates_options_is_named(llama, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        load(llama, tmp_path, PAIRS[:1], **options)


def test_a_template_with_the_date_gets_the_runs_first_day(llama, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", PAIRS[:1])
    for year in (2001, 2002):
        data = ChatData(
            llama, path, val_share=0, cache_dir=tmp_path, chat_template='{{ strftime_now("%Y") }}' + CHAT_ML
        )
        in_a_run(data, start_date=datetime.date(year, 1, 1))
        assert texts(data, data.train_set)[0].startswith(f"{year}{START}")


def test_only_the_first_launch_prints_a_record(llama, tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [pair("q" * 5000, "a\x1b[2J")])
    in_a_run(ChatData(llama, path, val_share=0, cache_dir=tmp_path))
    printed = capsys.readouterr().err
    assert f"assistant\n«a\\x1b[2J{END}»" in printed and len(printed) < 1500
    in_a_run(ChatData(llama, path, val_share=0, cache_dir=tmp_path), step=1)
    assert "«" not in capsys.readouterr().err


def test_preview_prints_records_and_loads_no_model(tmp_path, capsys):
    byte_tokenizer().save_pretrained(tmp_path / "only-a-tokenizer")
    path = write_jsonl(tmp_path / "a.jsonl", [pair("q", "a"), pair("q", ""), pair("q", "not shown")])
    arguments = [
        "preview",
        "--model",
        "dtrainer.recipes.causal_lm.CausalLM",
        "--model.name",
        str(tmp_path / "only-a-tokenizer"),
    ]
    arguments += ["--data", "dtrainer.recipes.causal_lm.ChatData", "--data.train", path, "--records", "2"]
    assert cli.main(arguments) == 0
    printed = capsys.readouterr().out
    assert f"a.jsonl: 22 tokens, 2 with a loss\n{START}user\nq{END}\n{START}assistant\n«a{END}»\n" in printed
    assert "Left out: Line 2" in printed and "not shown" not in printed
    assert cli.main(["preview"]) == 2
    write_jsonl(tmp_path / "a.jsonl", [pair("q", "")])
    assert cli.main(arguments) == 2 and "None of the first records" in capsys.readouterr().err


def digest_of_format_1(llama, tmp_path, set_up, **options):
    """The records differ between the formats in their masks, their length, their split and their packing."""
    rewrites = CHAT_ML.replace("{{ m.content }}", "{{ '(hm)' if loop.last and m.role != 'user' }}{{ m.content }}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama, chat_template=rewrites)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    roles = ("user", "assistant") * 2
    records = [
        {"messages": [{"role": role, "content": text} for role in roles], "system": "s"} for text in sentences(40)
    ]
    path = write_jsonl(
        tmp_path / "a.jsonl", [*records, pair("q", "a" * 1500), *[pair("q" * 1500, "a")] * 5, *PAIRS[:9]]
    )
    data = ChatData(str(tmp_path / "tokenizer"), path, cache_dir=tmp_path / "cache", **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        set_up(data)
    rows = [
        [each[name].tolist() for name in ("input_ids", "labels")]
        for part in (data.train_set, data.val_set)
        for each in part
    ]
    return len(data.train_set), len(data.val_set), zlib.crc32(np.concatenate(rows, axis=1).tobytes())


@pytest.mark.parametrize(
    ("options", "of_the_release"),
    [({}, (47, 3, 1583772457)), ({"packing": True, "max_length": 2000}, (7, 1, 708808295))],
)
def test_a_run_of_format_1_keeps_its_sequences(llama, tmp_path, options, of_the_release):
    """The expected values are those of release f67f80f."""
    assert (
        digest_of_format_1(llama, tmp_path, lambda data: in_a_run(data, recipe_format=1), **options) == of_the_release
    )
