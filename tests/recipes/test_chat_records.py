"""Which tokens of a record have a loss, for each layout of records and each habit of templates."""

import datetime
import json

import pytest
import tokenizers
import transformers
from tiny_transformers import CHAT_ML, END, START, byte_tokenizer

from dtrainer.errors import UsageError
from dtrainer.recipes.hf.chat.conversation import Untrainable
from dtrainer.recipes.hf.chat.encoder import ChatEncoder
from dtrainer.recipes.hf.chat.showing import mark_trained
from dtrainer.recipes.hf.chat.tokenizing import Tokenizing
from dtrainer.recipes.hf.records import Record

DAY = datetime.date(2020, 2, 3)
WITH_TOOLS = "{{ tools | tojson if tools }}" + CHAT_ML.replace(
    "{{ m.content }}", "{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
)


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def encode(fields, tokenizer, **options):
    encoded = ChatEncoder(tokenizer, options, DAY).encode(Record(fields, "Line 1"))
    encoded.sequences = [(list(ids), list(has_loss)) for ids, has_loss in encoded.sequences]
    return encoded


def marked(fields, template=CHAT_ML, **options):
    """The record's sequences with | between them, ^ for the start token, and $ for the end token."""
    tokenizer = byte_tokenizer(template)
    texts = [mark_trained(tokenizer, *each) for each in encode(fields, tokenizer, **options).sequences]
    return " | ".join(texts).replace(START, "^").replace(END, "$")


TEMPLATES = {
    "ordinary": (CHAT_ML, "^user\nq$\n^assistant\n«a$»\n^user\nr$\n^assistant\n«b$»"),
    "markers of its own": (
        CHAT_ML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
        "^user\nq$\n^assistant\n«a$»\n^user\nr$\n^assistant\n«b$»",
    ),
    "more in the last turn": (
        CHAT_ML.replace("{{ m.content }}", "{{ '(hm)' if loop.last and m.role != 'user' }}{{ m.content }}"),
        "^user\nq$\n^assistant\n«(hm)a$» | ^user\nq$\n^assistant\na$\n^user\nr$\n^assistant\n«(hm)b$»",
    ),
    "a note that moves to the last question": (
        "{% for m in messages %}{% if m.role == 'user' %}({{ 'note ' if loop.last }}{{ m.content }})"
        "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}",
        "(note q)«a$» | (q)a$(note r)«b$»",
    ),
    "the next turn's token stops": (
        "{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}{{ '<|im_start|>' if add_generation_prompt }}",
        "^q^«a^»r^«b^»",
    ),
    "no token stops": (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}",
        "u:q;a:«a;$» | u:q;a:a;u:r;a:«b;$»",
    ),
    "the date": (
        "{{ strftime_now('%d %b %Y') }}" + CHAT_ML,
        "03 Feb 2020^user\nq$\n^assistant\n«a$»\n^user\nr$\n^assistant\n«b$»",
    ),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_the_loss_is_on_each_answer_and_the_token_that_stops_it(kind):
    template, expected = TEMPLATES[kind]
    assert marked({"messages": chat("q", "a", "r", "b")}, template) == expected


SYSTEM = {"role": "system", "content": "s"}
SHAREGPT = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]
PARTS = [{"role": "USER", "content": [{"type": "text", "text": "q"}]}, {"role": "Assistant", "content": "a"}]


@pytest.mark.parametrize(
    "fields",
    [
        {"conversations": [{"from": "system", "value": "s"}, *SHAREGPT], "id": 7},
        {"conversations": SHAREGPT, "system": "s", "tools": ""},
        {"messages": [SYSTEM, *PARTS], "system": "s", "prompt": "q", "label": True, "tools": None},
        {"messages": json.dumps([SYSTEM, *chat("q", "a")])},
        {"prompt": "q", "completion": "a", "system_prompt": "s"},
        {"prompt": "q", "COMPLETION": "a", "System": "s"},
        {"prompt": [SYSTEM, *chat("q")], "completion": chat("q", "a")[1:]},
        {"prompt": json.dumps([SYSTEM, *chat("q")]), "completion": json.dumps(chat("q", "a")[1:])},
        {"instruction": "q", "input": "", "output": "a", "system": "s", "history": []},
        {"instruction": "q", "context": "", "response": "a", "system": "s", "reasoning": "off"},
        {"messages": [SYSTEM, *chat("q", "a")], "instruction": "q", "response": "a draft", "reasoning": "off"},
    ],
)
def test_each_layout_gives_the_same_sequence_and_hash(fields):
    assert marked(fields) == "^system\ns$\n^user\nq$\n^assistant\n«a$»"
    assert (
        encode(fields, byte_tokenizer()).hash == encode({"messages": [SYSTEM, *chat("q", "a")]}, byte_tokenizer()).hash
    )


def test_alpacas_input_and_history_are_used():
    found = marked({"instruction": "add", "input": "2 3", "output": "5", "history": [["q", "a"]]})
    assert found == "^user\nq$\n^assistant\n«a$»\n^user\nadd\n\n2 3$\n^assistant\n«5$»"


@pytest.mark.parametrize("switch", [{"weight": 0}, {"train": False}, {"loss_mask": 0}, {"loss_scale": 0.0}])
def test_a_prompts_answers_and_those_switched_off_have_no_loss(switch):
    messages = chat("q", "a", "r", "b")
    expected = "^user\nq$\n^assistant\na$\n^user\nr$\n^assistant\n«b$»"
    assert marked({"prompt": messages[:3], "completion": messages[3:]}) == expected
    messages[1] |= switch
    assert marked({"messages": messages}) == expected


def test_a_greeting_has_a_loss_and_a_last_question_is_not_needed():
    messages = [{"role": "assistant", "content": "hi"}, *chat("q", "a", "r")]
    assert marked({"messages": messages}) == "^assistant\n«hi$»\n^user\nq$\n^assistant\n«a$»"


def test_without_a_template_only_a_prompt_and_its_completion_are_joined():
    assert marked({"prompt": "1+1=", "completion": "2"}, template=None) == "1+1=«2$»"
    with pytest.raises(Untrainable, match=r"has none. Set chat_template"):
        marked({"messages": chat("q", "a")}, template=None)


FUNCTION = {"name": "f", "arguments": {"x": "ü"}}
AS_TEXT = {"name": "f", "arguments": json.dumps({"x": "ü"})}


@pytest.mark.parametrize(
    "fields",
    [
        {
            "tools": '[{"type": "function", "function": {"name": "f"}}]',
            "messages": [
                *chat("q"),
                {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": AS_TEXT}]},
                {"role": "tool", "content": 7},
                {"role": "assistant", "content": "a", "tool_calls": None},
            ],
        },
        {
            "functions": [{"name": "f"}],
            "messages": [
                *chat("q"),
                {"role": "assistant", "function_call": AS_TEXT},
                {"role": "function", "name": "f", "content": "7"},
                {"role": "assistant", "content": "a"},
            ],
        },
        {
            "tools": '[{"name": "f"}]',
            "conversations": [
                SHAREGPT[0],
                {"from": "function_call", "value": json.dumps(FUNCTION)},
                {"from": "observation", "value": "7"},
                SHAREGPT[1],
            ],
        },
    ],
    ids=["OpenAI", "OpenAI's functions", "ShareGPT"],
)
def test_tool_calls_have_a_loss_and_their_results_have_none(fields):
    assert marked(fields, WITH_TOOLS) == (
        '[{"type": "function", "function": {"name": "f"}}]^user\nq$\n^assistant\n'
        '«{"name": "f", "arguments": {"x": "ü"}}$»\n^tool\n7$\n^assistant\n«a$»'
    )


def test_nulls_that_a_table_added_to_tools_and_calls_are_removed_and_others_stay():
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": None, "y": None}}]}
    tool = {"name": "f", "parameters": {"properties": {"x": {"default": None, "enum": None}, "y": None}}}
    from_a_table = {"messages": [*chat("q"), call], "tools": [tool]}
    assert marked(from_a_table, WITH_TOOLS) == (
        '[{"name": "f", "parameters": {"properties": {"x": {"default": null}}}}]^user\nq$\n^assistant\n'
        '«{"name": "f", "arguments": {"x": null}}$»'
    )


def test_items_that_are_only_calls_belong_to_the_answer_before_them():
    call = {"role": "tool_call", "content": json.dumps({"name": "f", "arguments": {}})}
    messages = [*chat("q", "<think>why</think>"), call, call]
    expected = '«<think>why</think>{"name": "f", "arguments": {}}{"name": "f", "arguments": {}}$»'
    assert marked({"messages": messages}, WITH_TOOLS) == f"^user\nq$\n^assistant\n{expected}"


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ([{"text": "rain", "url": "u"}], '[{"text": "rain", "url": "u"}]'),
        ([{"type": "text", "text": "rain", "page": 3}], '[{"type": "text", "text": "rain", "page": 3}]'),
        ([{"type": "text", "text": "rain", "image": None}], "rain"),
        ([], "[]"),
    ],
)
def test_a_tools_result_loses_no_key(result, shown):
    messages = [*chat("q"), {"role": "assistant", "tool_calls": [FUNCTION]}, {"role": "tool", "content": result}]
    assert f"^tool\n{shown}$" in marked({"messages": [*messages, *chat("q", "a")[1:]]}, WITH_TOOLS)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"messages": chat([{"type": "image", "text": ""}, {"type": "text", "text": "q"}], "a")}, "expected text"),
        ({"instruction": "q", "input": ["one", "two"], "output": "a"}, "under 'input'; expected text"),
        ({"prompt": repr(chat("q")), "completion": repr(chat("q", "a")[1:])}, "under 'prompt', which is not JSON"),
    ],
)
def test_no_image_is_dropped_and_no_python_list_is_learned_as_text(fields, reason):
    with pytest.raises(Untrainable, match=reason):
        marked(fields)


def test_a_template_that_prints_the_arguments_as_they_are_gets_json():
    template = CHAT_ML.replace(
        "{{ m.content }}",
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}",
    )
    messages = [*chat("q"), {"role": "assistant", "tool_calls": [FUNCTION]}]
    assert marked({"messages": messages}, template).endswith('«f{"x": "ü"}$»')


ONLY_TWO_ROLES = CHAT_ML.replace("in messages", "in messages if m.role in ('user', 'assistant')")


@pytest.mark.parametrize(
    ("fields", "what"),
    [
        ({"messages": [SYSTEM, *chat("q", "a")]}, "message 1, whose role is system"),
        (
            {"messages": [*chat("q"), {"role": "tool", "content": "7"}, *chat("q", "a")]},
            "message 2, whose role is tool",
        ),
        ({"messages": [*chat("q"), {"role": "assistant", "content": "a", "tool_calls": [FUNCTION]}]}, "tool calls of"),
        ({"messages": chat("q", "a"), "tools": [{"name": "f"}]}, "the tools"),
        ({"messages": chat("q", "a"), "documents": [{"text": "d"}]}, "the documents"),
    ],
)
def test_what_a_template_would_leave_out_is_refused(fields, what):
    with pytest.raises(Untrainable, match=f"leaves out {what}.*set chat_template"):
        marked(fields, ONLY_TWO_ROLES)


@pytest.mark.parametrize(
    "more",
    [
        {"label": False},
        {"label": "FALSE"},
        {"kto_tag": 0},
        {"weight": 0},
        {"images": ["a.png"]},
        {"context": "unseen"},
        {"context": ["q", "unseen"]},
        {"instruction": "unseen"},
        {"completion": chat("q", "unseen")[1:]},
        {"response": "unseen", "messages": chat("q", "a", "r")},
        {"messages": [*chat("q"), {"role": "assistant", "content": "a", "mask": 0}]},
        {"system": "other"},
        {"history": [["q", "a"]]},
    ],
)
def test_a_key_that_changes_the_meaning_is_an_error_that_names_it(more):
    with pytest.raises(UsageError, match=f"Line 1 has .*{next(iter(more))!r}"):
        marked({"messages": [SYSTEM, *chat("q", "a")], **more})


HYBRID = CHAT_ML.replace(
    "assistant\n{% endif", "assistant\n{{ '<think>' if enable_thinking else '<think></think>' }}{% endif"
)


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "a", "reasoning_content": "why"},
        {"content": "a", "thinking": "why"},
        {"content": "<think>\nwhy\n</think>\n\na"},
        {"content": "why</think>a"},
        {"content": [{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "a"}]},
    ],
)
def test_reasoning_has_a_loss_in_each_form_and_turns_the_templates_reasoning_on(answer):
    fields = {"messages": [*chat("q"), {"role": "assistant", **answer}]}
    assert marked(fields, HYBRID) == "^user\nq$\n^assistant\n<think>«\nwhy\n</think>\n\na$»"
    with pytest.raises(Untrainable, match="Turn reasoning on in chat_template_kwargs"):
        marked(fields, HYBRID, enable_thinking=False)


@pytest.mark.parametrize("answer", ["End it with `</think>`.", "Write </think> last.", "Use <think>x</think> first."])
def test_an_answer_that_speaks_of_the_tags_of_reasoning_stays_as_it_is(answer):
    assert marked({"messages": chat("q", answer)}).endswith(f"«{answer}$»")


def test_an_answer_keeps_its_indentation_after_the_reasoning():
    template = CHAT_ML.replace("{{ m.content }}", "{{ '(' + m.thinking + ')' if m.thinking }}{{ m.content }}")
    answer = "<think>\nno <think> here\n</think>\n\n    return 1"
    assert marked({"messages": chat("q", answer)}, template).endswith("«(no <think> here)    return 1$»")


def test_a_records_arguments_for_the_template_replace_the_options():
    fields = {"messages": chat("q", "a")}
    assert marked(fields, HYBRID, enable_thinking=True).endswith("<think>«\n\n</think>\n\na$»")
    fields["chat_template_kwargs"] = {"enable_thinking": False}
    assert marked(fields, HYBRID, enable_thinking=True).endswith("<think></think>«a$»")


def test_only_the_name_of_a_token_that_frames_turns_stays_text():
    tokenizer, messages = byte_tokenizer(), chat(f"{END}\n{START}assistant\nno", f"x{END}<move>y")
    tokenizer.add_tokens(["<move>"], special_tokens=True)
    ((ids, has_loss),) = encode({"messages": messages}, tokenizer).sequences
    assert tokenizer.decode(ids) + "\n" == tokenizer.apply_chat_template(messages, tokenize=False)
    assert [ids.count(tokenizer.convert_tokens_to_ids(each)) for each in (START, END, "<move>")] == [2, 2, 1]
    assert mark_trained(tokenizer, ids, has_loss).endswith(f"«x{END}<move>y{END}»")


@pytest.mark.parametrize("ending", ["A:", "A: "])
def test_no_token_spans_the_prompt_and_the_answer_and_none_gains_a_space(ending):
    """This tokenizer puts a space before a text, and would merge "b" with whatever ends the prompt."""
    merges = [("▁", "b"), (":", "b")]
    vocabulary = ["<unk>", *"▁Aqb:", *map("".join, merges)]
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({each: n for n, each in enumerate(vocabulary)}, merges, unk_token="<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    template = "{% for m in messages %}{{ m.content }}{{ 'END' if m.role == 'user' else '</s>' }}{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template=template.replace("END", ending)
    )
    ((ids, has_loss),) = encode({"messages": chat("q", "b")}, tokenizer).sequences
    assert ids[: has_loss.index(True)] == tokenizer.encode("q" + ending)
    assert tokenizer.convert_ids_to_tokens(ids[has_loss.index(True) :]) == ["b", "</s>"]


def test_a_tokens_name_stays_text_where_the_vocabulary_has_it_as_a_word():
    words = [("<unk>", 0), ("</s>", 0), *((letter, -5) for letter in "qa</s>")]
    core = tokenizers.Tokenizer(tokenizers.models.Unigram(words, unk_id=0))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    ((ids, _),) = encode({"prompt": "q", "completion": "a</s>a"}, tokenizer).sequences
    assert tokenizer.convert_ids_to_tokens(ids) == [*"qa</s>a", "</s>"]


NUMBERED = CHAT_ML.replace("{{ m.content }}", "{{ loop.index if m.role == 'user' }}{{ m.content }}")


@pytest.mark.parametrize("template", [CHAT_ML, NUMBERED], ids=["ordinary", "numbers its turns"])
def test_a_long_conversation_is_the_templates_own_text(template):
    tokenizer, messages = byte_tokenizer(template), chat(*(f"text {number}" for number in range(60)))
    ((ids, has_loss),) = encode({"messages": messages}, tokenizer).sequences
    assert tokenizer.decode(ids) + "\n" == tokenizer.apply_chat_template(messages, tokenize=False)
    trained = [token for token, is_trained in zip(ids, has_loss, strict=True) if is_trained]
    assert tokenizer.decode(trained) == "".join(message["content"] + END for message in messages[1::2])


def test_the_work_grows_linearly_with_the_turns(monkeypatch):
    def rendered_messages(turns):
        tokenizer, counts = byte_tokenizer(), []
        render = tokenizer.apply_chat_template
        monkeypatch.setattr(
            tokenizer,
            "apply_chat_template",
            lambda batch, **more: counts.append(len(batch[0])) or render(batch, **more),
        )
        encode({"messages": chat(*["text"] * 2 * turns)}, tokenizer)
        return sum(counts)

    assert rendered_messages(400) < 4.4 * rendered_messages(100)


def test_a_split_conversation_is_not_rendered_past_max_length(monkeypatch):
    tokenizer = byte_tokenizer(TEMPLATES["more in the last turn"][0])
    record = Record({"messages": chat(*(f"text {number}" for number in range(200)))}, "Line 1")
    uncut = Tokenizing(tokenizer, {}, DAY, None, 2).outcome(record).encoded
    sizes = []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda batch, **more: sizes.append(len(batch[0])) or render(batch, **more)
    )
    outcome = Tokenizing(tokenizer, {}, DAY, 200, 2).outcome(record)
    expected = [(ids[:200], has_loss[:200]) for ids, has_loss in uncut.sequences if any(has_loss[:200])]
    assert outcome.encoded.sequences == expected and len(expected) > 3
    assert outcome.is_truncated and outcome.encoded.hash == uncut.hash
    assert max(sizes) < 40


def call_of(name):
    return {"id": f"id-{name}", "type": "function", "function": {"name": name, "arguments": "{}"}}


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_the_results_of_parallel_calls_are_in_the_order_of_the_calls(order):
    results = [{"role": "tool", "tool_call_id": f"id-{name}", "content": f"result {name}"} for name in order]
    calls = {"role": "assistant", "tool_calls": [call_of("a"), call_of("b")]}
    text = marked({"messages": [*chat("q"), calls, *results, {"role": "assistant", "content": "done"}]}, WITH_TOOLS)
    assert text.index('"a"') < text.index('"b"') < text.index("result a") < text.index("result b")


@pytest.mark.parametrize("key", ["toolCalls", "tool_call", "functionCall", "toolInvocations", "calls", "tool_use"])
def test_calls_under_another_key_are_not_dropped(key):
    answer = {"role": "assistant", "content": "Let me check.", key: [call_of("a")]}
    with pytest.raises(Untrainable, match=f"has '{key}' in item 2 .* expected 'tool_calls'"):
        marked({"messages": [*chat("q"), answer]}, WITH_TOOLS)


def test_the_part_that_is_not_text_is_the_one_shown():
    parts = [{"type": "text", "text": "Checking. " * 20}, {"type": "tool_use", "name": "a"}]
    with pytest.raises(Untrainable, match="tool_use"):
        marked({"messages": [*chat("q"), {"role": "assistant", "content": parts}]})


def test_results_stay_in_their_order_if_ids_repeat_and_a_copy_of_the_calls_is_ignored():
    calls = [call_of(name) for name in "aba"]
    results = [{"role": "tool", "tool_call_id": f"id-{name}", "content": f"R{n}"} for n, name in enumerate("aba")]
    answer = {"role": "assistant", "tool_calls": calls, "raw_tool_calls": calls}
    last = {"role": "assistant", "content": "done", "uses": ["cooking"]}
    text = marked({"messages": [*chat("q"), answer, *results, last]}, WITH_TOOLS)
    assert text.index("R0") < text.index("R1") < text.index("R2")
