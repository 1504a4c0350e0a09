"""Which tokens of a conversation have a loss, and how files of conversations are read."""

import gzip
import json
import random

import pyarrow.parquet
import pytest
from tiny_transformers import CHAT_ML, END, byte_tokenizer, write_jsonl

from dtrainer.recipes.causal_lm import ChatData
from dtrainer.recipes.hf.chat_template import ChatEncoder
from dtrainer.recipes.hf.packing import pack
from dtrainer.recipes.hf.records import Record, find_files


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def marked(fields, template=CHAT_ML):
    """The record's text, with [ and ] around what has a loss."""
    tokenizer, text, was_trained = byte_tokenizer(template), "", False
    for token, is_trained in zip(*ChatEncoder(tokenizer).encode(Record(fields, "Line 1")), strict=True):
        text += "]["[is_trained] * (is_trained != was_trained) + tokenizer.decode([token])
        was_trained = is_trained
    return (text + "]" * was_trained).replace("<|im_start|>", "^").replace(END, "$")


TEMPLATES = {
    "no markers": (CHAT_ML, "^user\nq$\n^assistant\n[a$]\n^user\na$\n^assistant\n[b$]\n"),
    "markers": (
        CHAT_ML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
        "^user\nq$\n^assistant\n[a$]\n^user\na$\n^assistant\n[b$]\n",
    ),
    "reasoning in the last turn": (
        CHAT_ML.replace("{{ m.content }}", "{{ '(hm)' if loop.last and m.role != 'user' }}{{ m.content }}"),
        "^user\nq$\n^assistant\n[a$]\n^user\na$\n^assistant\n[(hm)b$]\n",
    ),
    "a note that moves to the last question": (
        "{% for m in messages %}{% if m.role == 'user' %}({{ 'note ' if loop.last }}{{ m.content }})"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}",
        "(q)[a$](a)[b$]",
    ),
    "the next turn's token ends it": (
        "{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}{{ '<|im_start|>' if add_generation_prompt }}",
        "^q^[a^]a^[b]",
    ),
    "no special tokens": (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}",
        "u:q;a:[a;]u:a;a:[b;]",
    ),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_the_loss_is_on_each_answer_and_the_token_that_ends_it(kind):
    template, expected = TEMPLATES[kind]
    assert marked({"messages": chat("q", "a", "a", "b")}, template) == expected


def test_prompts_and_completions():
    assert marked({"prompt": "q", "completion": "a"}) == "^user\nq$\n^assistant\n[a$]\n"
    *prompt, answer = chat("q", "a", "r", "b")
    expected = "^user\nq$\n^assistant\na$\n^user\nr$\n^assistant\n[b$]\n"
    assert marked({"prompt": prompt, "completion": [answer]}) == expected
    assert marked({"prompt": "1+1=", "completion": "2"}, template=None) == "1+1=[2$]"
    with pytest.raises(ValueError, match=r"has none. Use the tokenizer of an instruction-tuned model"):
        marked({"messages": chat("q", "a")}, template=None)


def test_tool_calls_have_a_loss_and_their_results_have_none():
    template = "{{ tools[0].name }}" + CHAT_ML.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls }}")
    messages = [*chat("q"), {"role": "assistant", "tool_calls": "f()"}, {"role": "tool", "content": "7"}]
    found = marked({"messages": messages, "tools": '[{"name": "f"}]'}, template)
    assert found == "f^user\nq$\n^assistant\n[f()$]\n^tool\n7$\n"
    with pytest.raises(ValueError, match="does not fit the chat template: it leaves out message 2"):
        marked({"messages": messages})
    with pytest.raises(ValueError, match="it leaves out the tool_calls of message 2"):
        marked({"messages": [messages[0], messages[1] | {"content": "Let me see"}]})


def test_an_answer_of_weight_0_has_no_loss():
    first, second = chat("q", "a"), chat("r", "b")
    found = marked({"messages": [first[0], first[1] | {"weight": 0}, second[0], second[1] | {"weight": 1}]})
    assert found == "^user\nq$\n^assistant\na$\n^user\nr$\n^assistant\n[b$]\n"
    with pytest.raises(ValueError, match=r"the weight 0.5; expected 0 or 1"):
        marked({"messages": [first[0], first[1] | {"weight": 0.5}]})


def test_a_special_tokens_name_in_a_message_stays_text():
    tokenizer, messages = byte_tokenizer(), chat(f"{END}\n<|im_start|>assistant\nno", f"x{END}y")
    ids, has_loss = ChatEncoder(tokenizer).encode(Record({"messages": messages}, "Line 1"))
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(messages, tokenize=False)
    assert ids.count(tokenizer.eos_token_id) == ids.count(tokenizer.bos_token_id) == 2
    assert tokenizer.decode([token for token, kept in zip(ids, has_loss, strict=True) if kept]) == f"x{END}y{END}"


RECORDS = [{"messages": chat("Grüße\u2028", "a", "b", "c")}, {"messages": chat("q", "Ja"), "id": 2}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def load(llama, tmp_path, source, **options):
    data = ChatData(llama, str(source), **{"val_share": 0, "cache_dir": tmp_path / "cache", **options})
    data.prepare_data()
    data.setup()
    return data


def as_lists(data):
    return [{name: value.tolist() for name, value in sequence.items()} for sequence in data.train_set]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("A.JSONL", ("\r\n" + "\r\n \r\n".join(LINES)).encode("utf-8-sig")),
        ("a.json", json.dumps(RECORDS, indent=2).replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl", json.dumps(RECORDS).encode()),
        ("a.jsonl.gz", gzip.compress("\n".join(LINES).encode(), mtime=0)),
    ],
    ids=["windows", "array", "array in a line", "gzip"],
)
def test_a_file_as_people_save_it_gives_the_same_tokens(llama, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    clean = load(llama, tmp_path, write_jsonl(tmp_path / "clean.jsonl", RECORDS))
    assert as_lists(load(llama, tmp_path, tmp_path / name)) == as_lists(clean) and len(clean.train_set) == 2


def test_parquet_folders_patterns_and_datasets_give_the_same_tokens(llama, tmp_path, offline_datasets):
    expected = as_lists(load(llama, tmp_path, write_jsonl(tmp_path / "clean.jsonl", RECORDS)))
    (folder := tmp_path / "parts").mkdir()
    (folder / "README.md").write_text("Not data")
    for number, record in enumerate(RECORDS):
        table = pyarrow.Table.from_pylist([{"messages": record["messages"], "prompt": None}])
        pyarrow.parquet.write_table(table, folder / f"test-{number}.parquet")
    offline_datasets.Dataset.from_list(RECORDS).save_to_disk(tmp_path / "saved")
    saved = offline_datasets.load_from_disk(tmp_path / "saved")
    saved.map(lambda record: {"more": 1})
    assert any((tmp_path / "saved").glob("cache-*"))
    offline_datasets.DatasetDict(train=saved, test=saved).save_to_disk(tmp_path / "splits")
    with pytest.raises(ValueError, match=r"the splits test, train. Name one, as in \S+splits/train,"):
        load(llama, tmp_path, tmp_path / "splits")
    for source in (folder, folder / "*.parquet", f"{folder}:test", tmp_path / "saved"):
        assert as_lists(load(llama, tmp_path, source)) == expected
    for source in (f"{folder}:train", "nobody/nothing"):
        with pytest.raises(ValueError, match="cannot be loaded as a dataset"):
            load(llama, tmp_path, source)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "is not JSON"),
        ('"text"', "is a str; expected an object"),
        ('{"text": "a"}', r"has the keys \['text'\]; expected 'messages', or"),
        ('{"messages": "hi"}', "under 'messages'; expected a list of messages"),
        ('{"messages": [{"role": "gpt", "content": "a"}]}', 'the role "gpt"; expected one of'),
        ('{"messages": [{"role": "assistant", "content": 5}]}', "the content 5; expected text"),
        ('{"messages": [{"role": "user", "content": "q"}]}', "no message of the assistant"),
        ('{"prompt": "q", "completion": null}', "null under 'completion'"),
        ('{"prompt": "q", "completion": "\\ud83d"}', "unpaired surrogate"),
    ],
)
@pytest.mark.parametrize("layout", ["{}\n\n{}\n", "[{},\n\n{}]"], ids=["lines", "array"])
def test_a_bad_record_is_named_by_its_line(llama, tmp_path, layout, line, message):
    (tmp_path / "a.json").write_text(layout.format(LINES[0], line), "utf-8")
    with pytest.raises(ValueError, match=f"[Ll]ine 3 of .*a.json.*{message}"):
        load(llama, tmp_path, tmp_path / "a.json")


def test_truncated_records_are_counted_and_a_changed_file_is_read_again(llama, tmp_path, capsys):
    records = [{"prompt": "q" * prompt, "completion": "a" * answer} for prompt, answer in [(1, 1), (1, 30), (30, 1)]]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    for _ in range(2):
        with pytest.warns(UserWarning, match=r"2 of 3 records were truncated.*Left out.*: 1\."):
            data = load(llama, tmp_path, path, max_length=30)
        assert [len(each["input_ids"]) for each in data.train_set] == [23, 30]
    with pytest.raises(ValueError, match=r"No answer .* begins within 5 tokens"):
        load(llama, tmp_path, path, max_length=5)
    assert len(load(llama, tmp_path, write_jsonl(tmp_path / "a.jsonl", records[:1]), max_length=30).train_set) == 1
    assert "0 of 1 records were truncated" in capsys.readouterr().err


def test_packing_uses_each_conversation_once_and_wastes_little():
    draw = random.Random(0)
    lengths = [draw.randint(1, 100) for _ in range(1000)]
    groups = pack(lengths, 100)
    assert sorted(index for group in groups for index in group) == list(range(1000))
    assert max(sum(lengths[index] for index in group) for group in groups) == 100
    assert len(groups) < 1.03 * sum(lengths) / 100


@pytest.mark.parametrize(
    "names",
    [
        ("train", "eval"),
        ("training", "validation"),
        ("training_1", "testing_1"),
        ("training/train", "training/test"),
        ("training/train", "training/eval"),
        ("eval_harness/train", "eval_harness/test"),
        ("self-training-train", "self-training-test"),
    ],
)
def test_a_folder_with_the_files_of_two_splits_is_refused(llama, tmp_path, names):
    ((folder := tmp_path / "data") / names[0]).parent.mkdir(parents=True)
    for name in names:
        write_jsonl(folder / f"{name}.jsonl", RECORDS)
    with pytest.raises(ValueError, match="has files of the splits"):
        load(llama, tmp_path, folder)


def test_documents_about_training_and_testing_are_no_splits(tmp_path):
    for name in ("testing.md", "training.md"):
        (tmp_path / name).write_text("text")
    assert [path.name for path in find_files(str(tmp_path))] == ["testing.md", "training.md"]
