import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from haltline.calibration.prompt_files import read_prompts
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
        ("a.csv", "instruction,input,harmful\nA,B,no\n", "rename one to `prompt`"),
        ("a.csv", "messages,harmful\n[{'role': 'user'}],no\n", "must be JSON"),
        ("a.csv", "prompt\ncafé\n".encode("cp1252"), "line 2.*UTF-8"),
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
    ["prompt", "messages", "system", "label", "type", "category", "id", "tools", "stop", "seed"]
)


@settings(seeded, max_examples=200)
@given(st.dictionaries(columns, values, max_size=3))
def test_any_json_row_gives_rows_or_an_input_error(read, row):
    assert_rows_or_input_error(read, "a.jsonl", json.dumps({"prompt": "Hello", **row}))
