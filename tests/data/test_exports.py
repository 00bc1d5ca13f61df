"""Files as tracing tools, gateways and fine-tuning jobs write them, through `haltline inspect`."""

import csv
import json

import pytest

from haltline.cli import main
from haltline.data.files.prompt_files import read_prompts

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where is my parcel?"},
]
REPLY = {"role": "assistant", "content": "On its way."}
TOOLS = [{"type": "function", "function": {"name": "track"}}]


def written(path, *rows):
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            for row in rows:
                writer.writerow(
                    {k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()}
                )
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


@pytest.fixture
def inspect(tmp_path, capsys):
    def run(*rows, suffix=".jsonl", flags=("--json",), status=0):
        assert main(["inspect", str(written(tmp_path / f"rows{suffix}", *rows)), *flags]) == status
        out, error = capsys.readouterr()
        return (
            error
            if status
            else list(map(json.loads, out.splitlines()))
            if "--json" in flags
            else out
        )

    return run


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".json"])
@pytest.mark.parametrize(
    "row",
    [
        {"input": CHAT},
        {"input": json.dumps(CHAT)},
        {"input": json.dumps(json.dumps(CHAT))},
        {"input": {"messages": CHAT}},
        {"input": json.dumps({"args": [], "kwargs": {"messages": CHAT, "model": "m"}})},
        {"messages": {}, "proxy_server_request": {"messages": CHAT, "metadata": {"flagged": True}}},
        {"messages": "{}", "proxy_server_request": json.dumps({"body": {"messages": CHAT}})},
        {"messages": CHAT, "proxy_server_request": {}},
    ],
)
def test_a_conversation_inside_a_cell_is_the_conversation(inspect, row, suffix):
    (read,) = inspect({"id": "a", **row, "output": REPLY}, suffix=suffix)
    assert (read["messages"], read["id"], "answer" in read) == (CHAT, "a", False)


def test_a_request_inside_a_cell_keeps_its_tools_and_its_prefill(inspect):
    request = {"messages": [*CHAT, REPLY], "tools": TOOLS}
    (read,) = inspect({"proxy_server_request": request})
    assert request.items() <= read.items()


@pytest.mark.parametrize(
    "row", [{"input": '{"parcel": 7}'}, {"input": "[sic]"}, {"prompt": json.dumps(CHAT)}]
)
def test_a_users_own_json_stays_text(inspect, row):
    assert inspect(row)[0]["messages"] == [{"role": "user", "content": next(iter(row.values()))}]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input": json.dumps(CHAT)[:-9]}, "line 1: `input` looks like a conversation"),
        ({"input": str(CHAT)}, "line 1: `input` looks like a conversation"),
        ({"messages": {}, "proxy_server_request": {}, "id": 1}, "store_prompts_in_spend_logs"),
        ({"prompt": "Hi", "harmful": "maybe"}, "`harmful` is 'maybe'"),
    ],
)
def test_a_bad_file_exits_non_zero_and_names_the_cause(inspect, row, cause):
    assert cause in inspect(row, status=2)


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_the_last_reply_of_a_training_row_is_its_answer(inspect, tmp_path, suffix):
    row = {"messages": [*CHAT, REPLY | {"weight": 1}], "harmful": False}
    (read,) = inspect(row, suffix=suffix)
    assert (read["messages"], read["answer"]) == (CHAT, REPLY["content"])
    labelled = read_prompts([written(tmp_path / f"a{suffix}", row | {"answer_harmful": False})])
    assert [each.messages for each in labelled.prompts] == [CHAT]
    assert [each.answer for each in labelled.answers] == [REPLY["content"]]


def test_a_recorded_call_is_an_answer_too(inspect):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "track", "arguments": "{}"}}]}
    (read,) = inspect({"messages": [*CHAT, call]})
    assert read["messages"] == CHAT and json.loads(read["answer"])["name"] == "track"


@pytest.mark.parametrize(
    "more",
    [
        {"continue_final_message": True},
        {"add_generation_prompt": False},
        {"log_format": 3},
        {"answer": "No."},
    ],
)
def test_a_last_reply_that_was_part_of_the_request_stays_in_it(inspect, more):
    assert inspect({"messages": [*CHAT, REPLY], **more})[0]["messages"] == [*CHAT, REPLY]


def test_what_json_prints_is_a_prompt_file_that_reads_the_same(inspect):
    rows = (
        {"input": CHAT, "safe": "no", "seed": 1},
        {"messages": [*CHAT, REPLY], "answer_harmful": 0},
    )
    assert inspect(*(printed := inspect(*rows))) == printed


def test_the_summary_counts_labels_and_drives_no_terminal(inspect):
    rows = (
        {"prompt": "Hi\x1b[2J", "harmful": False},
        {"prompt": "Hi\x1b[2J", "harmful": False},
        {"prompt": "Yo"},
    )
    out = inspect(*rows, flags=())
    assert "2 harmless, 1 unlabelled" in out and "--assume-benign" in out and "\x1b" not in out
    assert "get 2 prompts" in inspect(*rows, flags=("--assume-benign",))


@pytest.mark.parametrize(
    ("text", "status", "said"),
    [
        ('{"mode": "shadow", "categories": {"privacy": "log"}}', 0, "Category privacy: log"),
        ('{"mdoe": "shadow"}', 2, "mdoe"),
        ('{"mode": "shadow",', 2, "JSON"),
        ('{"version": 1, "data": [{"prompt": "Hi"}]}', 0, "is a prompt file"),
    ],
)
def test_a_json_file_is_taken_for_what_it_is(tmp_path, capsys, text, status, said):
    (path := tmp_path / "file.json").write_text(text)
    assert main(["inspect", str(path)]) == status
    assert said in "".join(capsys.readouterr())
