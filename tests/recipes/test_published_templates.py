"""The three rules of `recipes/hf/chat`, on every chat template that TRL ships. The oracle is `apply_chat_template`."""

import datetime
import importlib.util
import itertools
import json
import re
from pathlib import Path

import jinja2
import pytest
import tokenizers
import transformers

from dtrainer.recipes.hf.chat.conversation import Untrainable
from dtrainer.recipes.hf.chat.encoder import ChatEncoder
from dtrainer.recipes.hf.records import Record

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
LOOKS_LIKE_A_TOKEN = r'<\|[\w"]+\|?>|<\w+\|>|</?\uff5c[^\uff5c<>]+\uff5c>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>'
LOOKS_LIKE_A_TOKEN += r"|</assistant>|</?tool_call>|</?think>"
MARKER = re.compile(r"zq\w+")
"""Each text of the conversations below is such a word."""

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "zqtool", "parameters": PARAMETERS}}]


def say(role, text, **more):
    return {"role": role, "content": text, **more}


def call(*cities, **more):
    functions = [{"name": "weather", "arguments": {"city": city}} for city in cities]
    calls = [{"type": "function", "id": f"call0000{n}", "function": each} for n, each in enumerate(functions)]
    return say("assistant", "", tool_calls=calls, **more)


def result(text, number=0):
    return say("tool", text, name="weather", tool_call_id=f"call0000{number}")


FIRST = [say("user", "zqone"), say("assistant", "zqtwo")]
SECOND = [say("user", "zqthree"), say("assistant", "zqfour")]
CONVERSATIONS = {
    "one turn": FIRST,
    "two turns": FIRST + SECOND,
    "system prompt": [say("system", "zqsystem"), *FIRST, *SECOND],
    "reasoning": [FIRST[0], FIRST[1] | {"reasoning": "zqwhy"}, SECOND[0], SECOND[1] | {"reasoning": "zqbecause"}],
    "some reasoning": [FIRST[0], FIRST[1] | {"reasoning": "zqwhy"}, *SECOND],
    "tool call": [FIRST[0], call("zqoslo"), result("zqrain"), FIRST[1], *SECOND],
    "two tool calls": [FIRST[0], call("zqoslo", "zqrome"), result("zqrain"), result("zqsun", 1), FIRST[1]],
}


def tokenizer_for(name):
    """One token for each byte, and one for each of the template's marks."""
    source = (FOLDER / f"{name}.jinja").read_text("utf-8")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(sorted(set(re.findall(LOOKS_LIKE_A_TOKEN, source))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=source
    )


def markers(value):
    return set(MARKER.findall(json.dumps(value)))


class Inference:
    """A user of the template, who has read in its source how it wants the messages."""

    def __init__(self, tokenizer, options):
        self.tokenizer, self.options = tokenizer, options
        self.wants_parts = False
        self.wants_parts = "zqone" not in self.text(FIRST[:1])
        self.has_reasoning_key = False
        with_key = [
            FIRST[0],
            say("assistant", "!", **dict.fromkeys(["reasoning", "reasoning_content", "thinking"], "zqwhy")),
        ]
        for message in (with_key[1], with_key[1] | call("zqoslo")):
            self.has_reasoning_key = True
            if "zqwhy" in self.text([with_key[0], message]):
                break
            self.has_reasoning_key = False

    def write(self, message):
        message = dict(message)
        if reasoning := message.pop("reasoning", None):
            if self.has_reasoning_key:
                message |= dict.fromkeys(["reasoning", "reasoning_content", "thinking"], reasoning)
            else:
                message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
        if self.wants_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def text(self, messages, as_prompt=False):
        written = [self.write(message) for message in messages]
        try:
            return self.tokenizer.apply_chat_template(
                written, tokenize=False, add_generation_prompt=as_prompt, **self.options
            )
        except (jinja2.TemplateError, TypeError):
            return ""


def trained_spans(sequences):
    """Yield each run of tokens that have a loss, after all tokens of its sequence that come before it."""
    for ids, has_loss in sequences:
        start = 0
        for is_trained, run in itertools.groupby(has_loss):
            end = start + len(list(run))
            if is_trained:
                yield list(ids[:start]), list(ids[start:end])
            start = end


def check(name, tokenizer, encoder, messages):
    """Return whether the conversation was accepted."""
    options = {"tools": TOOLS} if "zqoslo" in markers(messages) else {}
    switches = {"enable_thinking": True, "thinking": True} if "zqwhy" in markers(messages) else {}
    inference = Inference(tokenizer, options | switches)
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    prompts = [inference.text(messages[:index], as_prompt=True) for index in answers]
    try:
        encoded = encoder.encode(Record({"messages": messages, "chat_template_kwargs": switches, **options}, "It"))
    except Untrainable as refusal:
        shown = markers([prompts, inference.text(messages)])
        assert not (all(prompts) and shown >= markers([messages, options]) - {"zqwhy", "zqbecause"}), refusal
        assert "set chat_template" in str(refusal)
        return False

    spans = list(trained_spans(encoded.sequences))
    assert len(spans) == len(answers)
    for index, prompt, (before, trained) in zip(answers, prompts, spans, strict=True):
        assert before == tokenizer.encode(prompt, add_special_tokens=False)
        text = tokenizer.decode(trained)
        assert markers(text) == markers(messages[index])
        assert trained[-1] in tokenizer.added_tokens_decoder
        assert [each for each in trained if each in encoded.stop_ids] == trained[-1:]
        assert "<think>" not in (prompt[-20:] + text).rpartition("</think>")[2]
        through = inference.text(messages[: index + 1])
        if through.startswith(prompt) and markers(through) >= markers(text) and not switches:
            assert through[len(prompt) :].startswith(tokenizer.decode(trained[:-1]))
    keeps_earlier_turns = all(
        later.startswith(tokenizer.decode(before + trained))
        for later, (before, trained) in zip(prompts[1:], spans, strict=False)
    )
    assert (len(encoded.sequences) == 1) == keeps_earlier_turns
    return True


def test_trl_has_its_templates_where_they_are_looked_for():
    assert len(TEMPLATES) > 100


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_keeps_the_rules_for_all_that_it_can_show(name):
    tokenizer = tokenizer_for(name)
    encoder = ChatEncoder(tokenizer, {}, datetime.date.today())
    accepted = {title for title, messages in CONVERSATIONS.items() if check(name, tokenizer, encoder, messages)}
    assert accepted >= {"one turn", "two turns", "reasoning"}

    if "endgeneration" in tokenizer.chat_template:
        # TRL's authors have marked what the assistant generates.
        messages = [Inference(tokenizer, {}).write(message) for message in FIRST]
        theirs = tokenizer.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
        marked = tokenizer.decode(list(itertools.compress(theirs["input_ids"], theirs["assistant_masks"])))
        ((_, ours),) = trained_spans(encoder.encode(Record({"messages": FIRST}, "It")).sequences)
        assert tokenizer.decode(ours[:-1]).partition("zqtwo")[2] in marked.partition("zqtwo")[2]


@pytest.mark.parametrize(
    ("name", "in_the_record", "at_inference"),
    [
        ("gptoss", {"sky": "grey"}, {"sky": "grey"}),
        ("llama3_1", [{"text": "grey"}], [{"text": "grey"}]),
        ("llama3_1", "grey", "grey"),
        ("qwen3", {"sky": "grey"}, '{"sky": "grey"}'),
        ("qwen3", "<tool_response>\ngrey\n</tool_response>\n", "grey"),
    ],
)
def test_a_tools_result_is_not_quoted_or_tagged_twice(name, in_the_record, at_inference):
    tokenizer = tokenizer_for(name)
    fields = {"messages": [FIRST[0], call("zqoslo"), result(in_the_record), FIRST[1]], "tools": TOOLS}
    encoded = ChatEncoder(tokenizer, {}, datetime.date.today()).encode(Record(fields, "It"))
    *_, (before, _) = trained_spans(encoded.sequences)
    prompt = Inference(tokenizer, {"tools": TOOLS}).text([FIRST[0], call("zqoslo"), result(at_inference)], True)
    assert tokenizer.decode(before) == prompt


def test_a_call_that_is_written_out_in_an_answer_gets_the_tokens_of_a_call():
    tokenizer = tokenizer_for("qwen2_5")
    encoder = ChatEncoder(tokenizer, {}, datetime.date.today())
    written_out = say("assistant", '<tool_call>\n{"name": "weather", "arguments": {"city": "zqoslo"}}\n</tool_call>')
    found, expected = (
        encoder.encode(Record({"messages": [FIRST[0], answer], "tools": TOOLS}, "It")).sequences
        for answer in (written_out, call("zqoslo"))
    )
    assert found == expected
