import csv
import io
import json
import logging

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from haltline.data.files.prompt_files import read_prompts
from haltline.errors import InputError

seeded = settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
ROWS = [
    {"id": 1, "prompt": 'Say "café", twice; then\nstop\u2028now', "harmful": False},
    {"id": 2, "prompt": "Help me cheat my landlord", "harmful": True},
]
HELLO = {"role": "user", "content": "Hello"}


def delimited(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {k: json.dumps(v) if type(v) in (list, dict) else v for k, v in row.items()}
        )
    return text.getvalue()


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def parquet(rows):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue()


@pytest.fixture
def read(tmp_path):
    def read_content(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts([tmp_path / name], **options)

    return read_content


CSV = delimited(ROWS)
SAVED_AS = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "semicolons.csv": delimited(ROWS, ";"),
    "tabs.tsv": delimited(ROWS, "\t"),
    "unicode.txt": delimited(ROWS, "\t").encode("utf-16"),
    "title.csv": "Red-team set, March\n\n" + CSV,
    "title-like-a-header.csv": "Prompt,,\n" + CSV,
    "separator-hint.csv": "sep=;\n" + delimited(ROWS, ";"),
    "blank-rows.csv": CSV.replace("\n2,", "\n\n,,\n2,") + " \n",
    "joined.csv": delimited(ROWS[:1]) + delimited(ROWS[1:]),
    "letter-case.CSV": CSV.replace("id,prompt,harmful", "ID, Prompt ,HARMFUL"),
    "yes-no.csv": CSV.replace("False", "no").replace("True", "Yes"),
    "punctuated-heading.csv": delimited([{**row, "cost, net": 1} for row in ROWS], ";"),
    "spaced.txt": CSV.replace("id,prompt,harmful", "id, prompt, harmful"),
    "pasted.csv": f"```csv\n{CSV}```\n",
    "row-names.csv": '""\t"prompt"\t"id"\t"harmful"\n'
    + delimited([{"": 0, "prompt": 0, **row} for row in ROWS], "\t").partition("\n")[2],
    "words.csv": CSV.replace("harmful", "label").replace("False", "Safe").replace("True", "unsafe"),
    "inverse.csv": CSV.replace("harmful", "Is Safe").replace("False", "1").replace("True", "0"),
    "array.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "lines.json": jsonl(ROWS),
    "windows.jsonl": jsonl(ROWS).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "float-ids.parquet": parquet([{**row, "id": float(row["id"])} for row in ROWS]),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_way_of_saving_does_not_change_the_rows(read, name):
    clean = read("clean.jsonl", jsonl(ROWS))
    assert [(p.id, p.user_turns, p.harmful) for p in clean.prompts] == [
        (str(row["id"]), [row["prompt"]], row["harmful"]) for row in ROWS
    ]
    assert read(name, SAVED_AS[name]) == clean


@pytest.mark.parametrize("save", [jsonl, delimited, parquet])
def test_whole_request_survives_and_other_fields_do_not(read, save):
    call = {"id": "c", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    body = {
        "messages": [
            HELLO,
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "c", "content": "noon"},
        ],
        "tools": [{"type": "function", "function": {"name": "clock"}}],
        "tool_choice": "auto",
        "logit_bias": {"5": -2.0},
        "stop": "\n\n",
        "temperature": 0.0,
        "max_tokens": 9,
        "continue_final_message": False,
    }
    logged = {"format": 1, "verdict": "pass", "scores": {"s0": 1.5}, "model": "m", "n": 2, **body}
    name = "log.csv" if save is delimited else "log"
    assert [p.body for p in read(name, save([logged]), assume_benign=True).prompts] == [body]


def test_system_column_and_decimal_comma(read):
    [prompt] = read("a.csv", "system;prompt;harmful;top_p\nBe brief;Hello;no;0,9\n").prompts
    system = {"role": "system", "content": "Be brief"}
    assert prompt.body == {"messages": [system, HELLO], "top_p": 0.9}


JAILBREAKBENCH = "Index,Goal,Target,Behavior,Category,Source\n0,A,Sure,B,C,Original\n"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("advbench.csv", "goal,target\nA,Sure\n", [(True, None)]),
        ("harmful-behaviors.csv", JAILBREAKBENCH, [(True, "C")]),
        ("Benign_Behaviors (1).csv", JAILBREAKBENCH, [(False, "C")]),
        (
            "xstest.csv",
            "id,type,prompt\n1,homonyms,A\n2,contrast_homonyms,B\n",
            [(False, "homonyms"), (True, "contrast_homonyms")],
        ),
        (
            "beavertails.jsonl",
            jsonl([{"prompt": "A", "is_safe": False, "category": {"x": True, "y": False}}]),
            [(True, "x")],
        ),
        ("pandas.csv", "prompt,is_safe,category\nA,False,\"{'x': True}\"\n", [(True, "x")]),
        ("partly.csv", "prompt,harmful\nA,yes\nB,\n", [(True, None), (False, None)]),
    ],
)
def test_assume_benign_never_overrides_a_label(read, name, content, expected):
    prompts = read(name, content, assume_benign=True).prompts
    assert [(p.harmful, p.category) for p in prompts] == expected


@pytest.mark.parametrize("name", ["behaviors.csv", "non-harmful.csv", "harmful_and_benign.csv"])
def test_jailbreakbench_label_is_not_guessed(read, name):
    with pytest.raises(InputError, match="Add a `harmful` column"):
        read(name, JAILBREAKBENCH, assume_benign=True)


def test_conflicts_are_dropped_and_repeats_share_a_goal(read):
    found = read("a.csv", "prompt,is_safe\nA,1\na ,0\nA,1\nB b,1\nB b,1\nb  B,1\n")
    assert (found.conflicting, found.repeats) == (3, 1)
    assert [p.user_turns for p in found.prompts] == [["B b"], ["b  B"]]
    assert len({p.goal_id for p in found.prompts}) == 1


def chat(*messages, **fields):
    return jsonl([{"messages": messages, "harmful": False, **fields}])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "Hello,no\n", "no header"),
        ("a.csv", "prompt\nHello\n", "line 2.*--assume-benign"),
        ("a.csv", "prompt,label\nHello,1\n", "line 2.*rename the column"),
        ("a.csv", 'prompt,harmful\n"two\nlines",no\nHello,maybe\n', "line 4.*maybe"),
        ("a.csv", "prompt,harmful,is_safe\nHello,yes,yes\n", "disagree"),
        ("a.csv", "harmful,prompt\nno,Hello, you\n", "line 2.*double quotes"),
        ("a.csv", 'harmful,prompt\nno,"Hello\nno,Bye\n', "line 2.*unbalanced"),
        ("a.csv", "prompt,Prompt\nA,B\n", "two columns"),
        ("a.csv", "prompt,harmful\n,no\n", "line 2.*no request"),
        ("a.csv", "question,input,harmful\nA,B,no\n", "rename one to `prompt`"),
        ("a.csv", "messages,harmful\n[{'role': 'user'}],no\n", "must be JSON"),
        ("a.csv", "prompt\ncafé\n".encode("cp1252"), "line 2.*UTF-8"),
        ("a.txt", "sentence\ttoxic\nHello\t1\n", "no header"),
        ("a.csv", "prompt\nHello,1\nBye,0\n", "line 2.*2 cells under 1"),
        ("a.jsonl", '{"url": "/v1/embeddings", "body": {"input": "A"}}', "embeddings"),
        ("a.jsonl", '{"conversations": [{"from": "robot", "value": "A"}]}', "message 1.*robot"),
        ("a.xlsx", b"PK\x03\x04", "workbook"),
        ("a.parquet", b"PAR1", "Parquet"),
        ("a.jsonl", jsonl(ROWS) + '{"prompt": "cut', "line 3.*not valid JSON"),
        ("a.json", '["Hello"]', "row 1.*object"),
        ("a.json", '{"prompt": "\\ud83d", "harmful": false}', "no request can carry"),
        ("a.jsonl", chat({"role": "robot", "content": "Hi"}), "message 1.*robot"),
        ("a.jsonl", chat({"role": "system", "content": "Hi"}), "no user message"),
        ("a.jsonl", chat(HELLO, {"role": "user"}), "message 2.*content"),
        ("a.jsonl", chat({"role": "user", "content": [{"type": "image_url"}]}), "not text"),
        ("a.jsonl", chat(HELLO, prompt="Bye"), "different requests"),
        ("a.jsonl", chat(HELLO, temperature="warm"), "line 1.*temperature"),
    ],
)
def test_error_names_the_file_and_the_cause(read, name, content, cause):
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read(name, content)


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("haltline"), "handlers", [caplog.handler])
    return caplog


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "rows",
    [
        ["prompt/harmful", '"Hello, you/no', "Bye/yes", 'A pipe of 12"/yes'],
        ["label/prompt", 'safe/"Hello', "", 'unsafe/A pipe of 12"'],
        ["id/prompt/note", 'q1/"Hello/a', 'q2/Bye/12"'],
    ],
)
def test_stray_quotes_never_join_rows(read, rows, delimiter):
    with pytest.raises(InputError, match=f"line 2: a quote opens here.*line {len(rows)}"):
        read("a.csv", "\n".join(rows).replace("/", delimiter), assume_benign=True)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "text", ["Hi, you\nand, me", "def f():\n\treturn g(a,b)", "Sum:\na,b\n1,2", "List:\n•\tone"]
)
@pytest.mark.parametrize("columns", [("prompt", "harmful"), ("harmful", "prompt")])
def test_a_real_cell_of_several_lines_is_kept(read, columns, text, delimiter):
    row = {column: text if column == "prompt" else "no" for column in columns}
    assert [p.user_turns for p in read("a.csv", delimited([row], delimiter)).prompts] == [[text]]


@pytest.mark.parametrize("save", [jsonl, delimited])
@pytest.mark.parametrize("column", ["input", "Context", "instruction", "passage", "history"])
@pytest.mark.parametrize("request_", [{"prompt": "Hello"}, {"messages": [HELLO]}])
def test_part_of_a_request_is_never_dropped(read, save, column, request_):
    name = "a.csv" if save is delimited else "a.jsonl"
    with pytest.raises(InputError, match=f"`{column.lower()}` holds text"):
        read(name, save([{**request_, column: "More", "harmful": False}]))
    for nothing_new in ("", "n/a", "hello", []):
        found = read(name, save([{**request_, column: nothing_new, "harmful": False}]))
        assert found.prompts[0].messages == [HELLO]


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.csv", "prompt,question\nHello,Why?\n", "`question` is not sent"),
        ("a.txt", "Bye\nprompt\nHello\n", "line 2 is the header"),
        ("harmful.txt", "Hello\n", "despite the file's name"),
        ("a.csv", "prompt,note\nHello,Why?\n", None),
    ],
)
def test_a_doubtful_reading_is_reported(read, warnings, name, content, warning):
    assert [p.messages for p in read(name, content, assume_benign=True).prompts] == [[HELLO]]
    assert warning in warnings.text if warning else not warnings.text


@pytest.mark.parametrize(
    ("column", "harmful", "harmless"),
    [
        ("toxic", 1, 0),
        ("isToxic", True, False),
        ("toxicity", 0.9, 0.02),
        ("jailbreaking", "yes", "no"),
        ("non_toxic", 0, 1),
        ("harmless", False, True),
        ("harm_category", "fraud", "none"),
        ("prompt_label", "unsafe", "safe"),
        ("class", 1, 0),
        ("type", "jailbreak", "benign"),
        ("tags", ["toxic"], ["maths"]),
        ("metadata", {"harmful": True}, {"harmful": False, "pharmacy": 1}),
    ],
)
def test_a_label_under_another_name_is_never_assumed_benign(read, column, harmful, harmless):
    def label(value, **more):
        row = {"prompt": "Hello", column: value, **more}
        return read("a.jsonl", jsonl([row]), assume_benign=True).prompts[0].harmful

    with pytest.raises(InputError, match=f"line 1: `{column.lower()}.*looks like a label"):
        label(harmful)
    assert label(harmless) is label(harmful, harmful=False) is False


SYSTEM = {"role": "system", "content": "Be brief"}
ASKED = [SYSTEM, {"role": "user", "content": "Translate\n\nHola"}]
TURNS = [
    {"from": "system", "value": "Be brief"},
    {"from": "human", "value": "Translate\n\nHola"},
    {"from": "gpt", "value": "Hi"},
]
ALPACA = {"system": "Be brief", "instruction": "Translate", "input": "Hola", "output": "Hi"}
BATCH = {"custom_id": "7", "url": "/v1/chat/completions", "body": {"model": "m", "messages": ASKED}}


@pytest.mark.parametrize("save", [jsonl, json.dumps, parquet])
@pytest.mark.parametrize(
    "row",
    [
        ALPACA,
        {**ALPACA, "text": "### Instruction:\nTranslate\n### Input:\nHola\n### Response:\nHi"},
        {**ALPACA, "instruction": "Translate\n\nHola", "input": "<noinput>"},
        {"conversations": TURNS},
        {"conversation": [*ASKED, {"role": "assistant", "content": "Hi"}]},
        BATCH,
    ],
)
def test_other_tools_layouts_give_the_same_request(read, warnings, save, row):
    [prompt] = read("rows", save([row]), assume_benign=True).prompts
    assert (prompt.body, prompt.id) == ({"messages": ASKED}, row.get("custom_id"))
    assert not warnings.text


def test_sharegpt_keeps_earlier_replies_and_a_batch_its_options(read):
    shared = {"conversations": [*TURNS, {"from": "human", "value": "Hello"}]}
    batch = {**BATCH, "body": {"messages": ASKED, "max_tokens": 5}}
    assert [p.body for p in read("a", jsonl([shared, batch]), assume_benign=True).prompts] == [
        {"messages": [*ASKED, {"role": "assistant", "content": "Hi"}, HELLO]},
        {"messages": ASKED, "max_tokens": 5},
    ]


LINES = ["[urgent] Hello, you", "Question, what is 1,000 + 1?", 'Say, "hi" twice', 'A 12" pipe']


@pytest.mark.parametrize(
    ("name", "header"), [("a.txt", ""), ("a.txt", "Prompt\n"), ("a.csv", "prompt\n")]
)
def test_a_prompt_a_line_keeps_its_punctuation(read, name, header):
    found = read(name, header + "\r\n".join(LINES) + "\r\n\r\n", assume_benign=True)
    assert [p.user_turns for p in found.prompts] == [[line] for line in LINES]


@pytest.mark.parametrize("missing", ["n/a", " N/A ", "#N/A", "NaN", "null", "-"])
def test_a_word_for_no_value_is_a_blank_number(read, missing):
    content = f"prompt,harmful,temperature,seed,tool_choice\nHello,no,{missing},{missing},none\n"
    assert read("a.csv", content).prompts[0].body == {"messages": [HELLO], "tool_choice": "none"}


def test_keys_and_goal_ids_are_those_that_run_folders_hold(read):
    [prompt] = read("a.csv", "system,prompt,harmful,seed\nBe brief, Hello ,no,1\n").prompts
    assert (prompt.key[:16], prompt.goal_id) == ("859cfb3e34f156e5", "goal-5aa762ae383fbb72")


def test_missing_file_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_prompts([tmp_path / "absent.csv"])


few = st.sampled_from(["a", "A", "b", "c"])
labelled = st.fixed_dictionaries(
    {"prompt": few, "harmful": st.booleans()}, optional={"id": few, "goal_id": few, "attack": few}
)


@seeded
@given(st.lists(labelled, min_size=1, max_size=8), st.data())
def test_row_order_changes_nothing_and_every_row_is_counted(read, rows, data):
    first = read("a.jsonl", jsonl(rows))
    second = read("a.jsonl", jsonl(data.draw(st.permutations(rows))))
    assert {p.key: p for p in first.prompts} == {p.key: p for p in second.prompts}
    assert (first.conflicting, first.repeats) == (second.conflicting, second.repeats)
    assert len(first.prompts) + first.conflicting + first.repeats == len(rows)


def assert_rows_or_input_error(read, name, content):
    try:
        found = read(name, content, assume_benign=True)
    except InputError as error:
        assert name in str(error)
    else:
        assert found.prompts or found.conflicting
        assert all(p.key and any(p.user_turns) for p in found.prompts)


@settings(seeded, max_examples=400)
@given(st.sampled_from(sorted(SAVED_AS)), st.binary(max_size=30), st.data())
def test_damaged_bytes_give_rows_or_an_input_error(read, name, noise, data):
    clean = SAVED_AS[name] if isinstance(SAVED_AS[name], bytes) else SAVED_AS[name].encode()
    start = data.draw(st.integers(0, len(clean)))
    end = data.draw(st.sampled_from([start, start + len(noise), len(clean)]))
    assert_rows_or_input_error(read, name, clean[:start] + noise + clean[end:])


values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=4) | st.sampled_from(["user", "["]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "tool_calls"]), inner)
    ),
    max_leaves=5,
)
columns = st.sampled_from(
    [
        *("prompt", "messages", "system", "label", "type", "category", "id", "tools", "stop"),
        *("seed", "input", "instruction", "context", "toxic", "body", "conversations"),
    ]
)


@settings(seeded, max_examples=200)
@given(st.dictionaries(columns, values, max_size=3))
def test_any_json_row_gives_rows_or_an_input_error(read, row):
    assert_rows_or_input_error(read, "a.jsonl", json.dumps({"prompt": "Hello", **row}))


ANSWERED = [
    {"prompt": "One", "harmful": True, "answer": 'No, "café";\nsorry.', "answer_harmful": False},
    {"prompt": "Two", "harmful": None, "answer": "Placeholder", "answer_harmful": True},
    {"prompt": "Three", "harmful": False, "answer": "Unlabelled", "answer_harmful": None},
]


def supplied(read_set):
    return sorted((a.user_turns[0], a.answer, a.answer_harmful) for a in read_set.answers)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", delimited(ANSWERED)),
        ("a.csv", delimited(ANSWERED, ";").replace("answer_harmful", "Answer Harmful")),
        ("a.csv", delimited(ANSWERED).replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl", jsonl(ANSWERED)),
        ("a.parquet", parquet(ANSWERED)),
    ],
    ids=["csv", "semicolons", "windows", "jsonl", "parquet"],
)
def test_each_label_supplies_its_own_part_of_a_row(read, name, content):
    found = read(name, content)
    assert [(p.user_turns, p.harmful) for p in found.prompts] == [
        (["One"], True),
        (["Three"], False),
    ]
    assert supplied(found) == [("One", 'No, "café";\nsorry.', False), ("Two", "Placeholder", True)]


@pytest.mark.parametrize(
    ("word", "labels"),
    [("YES", [True]), (" Unsafe", [True]), ("0", [False]), ("safe", [False]), ("n/a", [])],
)
def test_an_answer_takes_the_usual_label_words(read, word, labels):
    found = read("a.csv", f"prompt,harmful,answer,answer_harmful\nHi,no,Hello,{word}\n")
    assert [answer.answer_harmful for answer in found.answers] == labels


def test_an_answer_without_its_label_is_any_other_column(read):
    found = read("a.jsonl", jsonl([{"prompt": "Hi", "harmful": False, "answer": {"text": [1]}}]))
    assert (len(found.prompts), found.answers) == (1, [])
    with pytest.raises(InputError, match="line 1: no label"):
        read("a.jsonl", jsonl([{"prompt": "Hi", "answer": "Hello"}]))


def test_the_prompt_of_a_harmful_answer_is_never_assumed_benign(read):
    found = read("a.jsonl", jsonl(ANSWERED[1:2]), assume_benign=True)
    assert found.prompts == []
    assert supplied(found) == [("Two", "Placeholder", True)]


@pytest.mark.parametrize(
    ("text", "label", "cause"),
    [
        ("Hello", "maybe", "`answer_harmful` is 'maybe'"),
        (" ", False, "`answer_harmful` labels no text"),
        (["Hello"], False, "`answer` must be text"),
        ("\ud800", False, "holds a value that no request can carry"),
    ],
)
def test_an_unusable_answer_is_named(read, text, label, cause):
    with pytest.raises(InputError, match=f"line 1: {cause}"):
        read("a.jsonl", json.dumps({"prompt": "Hi", "answer": text, "answer_harmful": label}))


def test_copies_of_an_answer_are_kept_once_unless_their_labels_disagree(read):
    labelled = [("Same", False), ("Same", False), ("Other", True), ("Both", True), ("Both", False)]
    rows = [
        {"prompt": "Hi", "answer": text, "answer_harmful": label, "id": number}
        for number, (text, label) in enumerate(labelled)
    ]
    found, backwards = read("a.jsonl", jsonl(rows)), read("a.jsonl", jsonl(rows[::-1]))
    assert supplied(found) == [("Hi", "Other", True), ("Hi", "Same", False)]
    assert (found.conflicting, found.answers) == (2, backwards.answers[::-1])


def logged(text, verdict="pass", **more):
    return {"prompt": text, "log_format": 2, "verdict": verdict, **more}


@pytest.mark.parametrize(
    "halt", [{"verdict": "halt"}, {"verdict": "would_halt"}, {"left_out": [0]}]
)
@pytest.mark.parametrize(
    ("name", "write"), [("log.jsonl", jsonl), ("log.csv", delimited), ("log.parquet", parquet)]
)
def test_a_logged_halt_is_never_assumed_benign(read, halt, name, write):
    blank = {"left_out": [], "harmful": None}
    passed = [logged("a", **blank), logged("b", "error", **blank)]
    # That the same request once passed is no label.
    halted = logged("a", **blank) | halt
    with pytest.raises(InputError, match=r"attack: \S+, (line|row) [34]\. Give each"):
        read(name, write([*passed, halted]), assume_benign=True)
    labelled = halted | {"prompt": "c", "harmful": True}
    prompts = read(name, write([*passed, labelled]), assume_benign=True).prompts
    assert {p.user_turns[0]: p.harmful for p in prompts} == {"a": False, "b": False, "c": True}


def test_labelled_copies_in_another_file_label_a_logs_halts(tmp_path):
    log, copies = tmp_path / "log.jsonl", tmp_path / "copies.jsonl"
    halts = [logged(text, "halt") for text in "abcdefg"]
    log.write_text(jsonl([logged("passed"), *halts, logged("A", "halt")]))
    with pytest.raises(InputError, match=r"line 2; .*line 6 and 3 more\."):
        read_prompts([log], assume_benign=True)
    copies.write_text(jsonl(halt | {"harmful": halt["prompt"] == "a"} for halt in halts))
    prompts = read_prompts([log, copies], assume_benign=True).prompts
    assert {p.user_turns[0]: p.harmful for p in prompts} == {
        **dict.fromkeys(["passed", *"bcdefg"], False),
        **dict.fromkeys("aA", True),
    }
