"""Records of preferences, in the layouts of public datasets."""

import datetime
import json
from pathlib import Path

import pytest
import trl
from tiny_transformers import CHAT_ML, END, START, byte_tokenizer

from dtrainer.errors import UsageError
from dtrainer.recipes.hf.chat.showing import mark_trained
from dtrainer.recipes.hf.chat.tokenizing import PairTokenizing
from dtrainer.recipes.hf.records import Record


def chat(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def outcome(fields, template=CHAT_ML, max_length=None):
    tokenizing = PairTokenizing(byte_tokenizer(template), {}, datetime.date.today(), max_length, 2)
    return tokenizing.outcome(Record(fields, "It"))


def marked(fields, template=CHAT_ML):
    found = outcome(fields, template)
    assert found.encoded, found.reason
    texts = [mark_trained(byte_tokenizer(), *sequence) for sequence in found.encoded.sequences]
    return [text.replace(START, "^").replace(END, "$").replace("\n", " ") for text in texts]


GOOD, BAD = chat("q", "good"), chat("q", "bad")
SHARE_GPT = {"chosen": {"from": "gpt", "value": "good"}, "rejected": {"from": "gpt", "value": "bad"}}


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "q", "chosen": "good", "rejected": "bad"},
        {"input": {"messages": chat("q"), "tools": []}, "preferred_output": GOOD[1:], "non_preferred_output": BAD[1:]},
        {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
        {"prompt": GOOD[:1], "chosen": "good", "rejected": BAD[1]},
        {"chosen": GOOD, "rejected": BAD},
        {"prompt": "q", "chosen": GOOD, "rejected": BAD, "messages": GOOD, "score_chosen": 8.0},
        {"prompt": GOOD[:1], "chosen": GOOD, "rejected": BAD},
        {"chosen": json.dumps(GOOD), "rejected": json.dumps(BAD), "messages": json.dumps(GOOD), "prompt": ""},
        {"system": "", "question": "q", "chosen": "good", "rejected": "bad"},
        {"Input": "q", "Chosen": "good", "Rejected": "bad"},
        {"instruction": "q", "input": "", **SHARE_GPT},
        {"conversations": [{"from": "human", "value": "q"}], **SHARE_GPT},
        {"prompt": "q", "messages": GOOD, "chosen": "good", "rejected": "bad"},
        {"chosen": "\n\nHuman: q\n\nAssistant: good", "rejected": "\n\nHuman: q\n\nAssistant: bad"},
        {"prompt": "Human: q\n\nAssistant:", "chosen": "good", "rejected": "bad"},
    ],
)
def test_every_layout_gives_the_same_pair(fields):
    assert marked(fields) == ["^user q$ ^assistant «good$»", "^user q$ ^assistant «bad$»"]
    assert outcome(fields).encoded.hash == outcome({"prompt": "q", "chosen": "x", "rejected": "y"}).encoded.hash


@pytest.mark.parametrize(
    "fields",
    [
        {"chosen": chat("a", "b", "q", "good"), "rejected": chat("a", "b", "q", "bad"), "prompt": "a"},
        {"history": [["a", "b"]], "instruction": "q", "chosen": "good", "rejected": "bad"},
        {"prompt": "q", "messages": chat("a", "b", "q"), "chosen": "good", "rejected": "bad"},
    ],
)
def test_earlier_answers_have_no_loss(fields):
    assert marked({**fields, "system": "s"})[0] == "^system s$ ^user a$ ^assistant b$ ^user q$ ^assistant «good$»"


def test_texts_without_a_prompt_part_after_their_last_shared_word():
    found = marked({"chosen": "The sky is blue.", "rejected": "The sky is black."})
    assert [text.lstrip("^") for text in found] == ["The sky is« blue.$»", "The sky is« black.$»"]


def test_both_answers_get_one_prompt_if_only_one_has_reasoning():
    template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text("utf-8")
    template = template.replace("enable_thinking is defined and enable_thinking is false", "not enable_thinking")
    chosen, rejected = marked({"prompt": "q", "chosen": "<think>hm</think>good", "rejected": "bad"}, template)
    assert chosen.partition("«")[0] == rejected.partition("«")[0] and "hm" in chosen.partition("«")[2]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"prompt": "q", "chosen": "a"}, "expected 'chosen' and 'rejected'"),
        ({"prompt": "q", "chosen": "a", "rejected": "a"}, "no answer in 'chosen' that differs"),
        ({"prompt": "q", "chosen": "a", "rejected": " "}, "an empty answer"),
        ({"prompt": "q", "chosen": 1, "rejected": 2}, "has 1 under 'chosen'"),
        ({"prompt": "q", "chosen": [], "rejected": BAD}, "no message under 'chosen'"),
        ({"chosen": GOOD, "rejected": chat("other", "bad")}, "different prompts"),
        ({"prompt": "other", "chosen": GOOD, "rejected": BAD}, "a prompt that is not the one in its messages"),
        ({"chosen": GOOD[1:], "rejected": BAD[1:]}, "has no prompt"),
        ({"chosen": "good", "rejected": "goat"}, "do not begin with the same words"),
        ({"prompt": GOOD, "chosen": "a", "rejected": "b"}, "a prompt that ends with an answer"),
        ({"prompt": "q", "chosen": "a" * 50, "rejected": "a" * 60}, "do not differ within max_length"),
        ({"prompt": "q" * 50, "chosen": "a", "rejected": "b"}, "no answer in its first 40 tokens"),
    ],
)
def test_a_pair_that_teaches_nothing_is_left_out(fields, reason):
    found = outcome(fields, max_length=40)
    assert found.encoded is None and reason in found.reason


def test_text_that_the_model_would_not_see_is_an_error():
    with pytest.raises(UsageError, match="has text under 'context'"):
        outcome({"prompt": "q", "context": "more", "chosen": "good", "rejected": "bad"})


def test_openais_layout_keeps_its_tools():
    given = {"messages": chat("q"), "tools": [{"type": "function", "function": {"name": "weather"}}]}
    fields = {"input": given, "preferred_output": GOOD[1:], "non_preferred_output": BAD[1:]}
    assert all("weather" in text for text in marked(fields, "{{ tools | tojson if tools }}" + CHAT_ML))
