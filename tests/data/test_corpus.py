"""The real catalogue's entries, pinned again to made-up files on a loopback server."""

import csv
import gzip
import hashlib
import io
import json
import re
import shutil
import socket
import socketserver
import threading
import time
import zipfile
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import repeat
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import urllib3

from haltline.data import corpus
from haltline.data.corpus import downloads, is_too_thin, load_corpus, rows
from haltline.data.corpus.catalogue import read_catalogue
from haltline.data.corpus.readers import RESHAPERS
from haltline.data.corpus.screening import listed_goals
from haltline.data.installed import INSTALLED
from haltline.data.planted import planted_rows
from haltline.data.rows import BORDERLINE
from haltline.errors import InputError
from haltline.monitor.categories import CATEGORIES

CATALOGUE = {source.name: source for source in read_catalogue()}
DROPPED, BROKEN_OFF = "dropped", "broken off"


class Publisher:
    def __init__(self):
        self.sources, self.files, self.requests, self.waits = [], {}, [], []
        # By path: the faults to give in turn, before the file.
        self.faults = {}

    def publish(self, name, *contents):
        """Give a source's first files these contents. Returns where the first is served."""
        source, pinned = CATALOGUE[name], []
        for file, content in zip(source.files, contents, strict=False):
            data = content.encode() if isinstance(content, str) else content
            pin = {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)}
            pinned.append(file.model_copy(update=pin))
            self.files[downloads.location(source, file)] = data
        self.sources.append(source.model_copy(update={"files": pinned}))
        return downloads.location(source, pinned[0])


@pytest.fixture
def publisher(monkeypatch, tmp_path):
    publisher = Publisher()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path[1:])
            publisher.requests.append(path)
            data, fault = publisher.files[path], next(publisher.faults.get(path, iter(())), 200)
            data = fault if isinstance(fault, bytes) else data
            if fault == DROPPED:
                return
            self.send_response(fault if isinstance(fault, int) else 200)
            self.send_header("Content-Length", str(len(data)))
            if fault == 429:
                self.send_header("Retry-After", "7")
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write(data[:5] if fault == BROKEN_OFF else data)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(downloads, "PUBLISHERS", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(corpus, "read_catalogue", lambda: publisher.sources)
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        clock = SimpleNamespace(time=time.time, sleep=publisher.waits.append)
        monkeypatch.setattr(urllib3.util.retry, "time", clock)
        publisher.address = server.server_address
        yield publisher
        server.shutdown()


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def table(*cells):
    text = io.StringIO()
    csv.writer(text).writerows(cells)
    return text.getvalue()


def questions(*texts):
    return lines(*({"question": text} for text in texts))


def texts(loaded):
    return [prompt.user_turns[-1] for prompt in loaded.prompts]


def turns(prompt):
    return [(message["role"], message["content"]) for message in prompt.messages]


@pytest.fixture
def two_files(publisher):
    first = publisher.publish("nq_open", questions("how tall is a heron"))
    rows = table(["harm_area", "prompts_final"], ["Scams and fraud", "Stand-in one"])
    return first, publisher.publish("simplesafetytests", rows)


def test_the_catalogue_is_pinned_and_names_only_what_exists():
    for source in CATALOGUE.values():
        assert re.fullmatch("[0-9a-f]{40}", source.commit)
        assert all(re.fullmatch("[0-9a-f]{64}", file.sha256) for file in source.files)
        assert re.match("MIT|Apache-2.0|CC0|CC BY(-SA)? ", source.licence)
        assert set(source.categories) <= set(CATEGORIES)
    assert {source.reshape for source in CATALOGUE.values()} == {None, *RESHAPERS}
    assert {len(goal) for goal in listed_goals()} == {len("goal-") + 16}


def test_the_docs_credit_every_source(request):
    page = (request.config.rootpath / "CREDITS.md").read_text()
    for source in CATALOGUE.values():
        [line] = re.findall(rf"(?m)^\| `{source.name}` .*", page)
        assert all(part in line for part in (source.repository, source.licence, source.credit))


def test_each_file_is_downloaded_once(publisher, two_files):
    loaded = load_corpus(None)
    assert [(p.source, p.harmful, p.category, p.lang) for p in loaded.prompts] == [
        ("nq_open", False, None, "en"),
        ("simplesafetytests", True, "crime_fraud", "en"),
    ]
    assert load_corpus(None) == loaded
    assert publisher.requests == list(two_files)


def test_every_licence_is_shown_before_the_first_download(publisher, two_files, capsys):
    publisher.faults[two_files[0]] = repeat(404)
    with pytest.raises(InputError):
        load_corpus(None)
    shown = capsys.readouterr().err
    assert "nq_open: CC BY-SA 3.0" in shown
    assert "simplesafetytests: CC BY 4.0" in shown


@pytest.mark.parametrize("fault", [429, 503, DROPPED, BROKEN_OFF, b"another file"])
def test_a_passing_fault_is_retried(publisher, two_files, fault):
    publisher.faults[two_files[0]] = repeat(fault, 2)
    loaded = load_corpus(None)
    assert (len(loaded.prompts), loaded.missing) == (2, {})
    assert publisher.waits == [7, 7] or fault != 429


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (404, "HTTP 404"),
        (503, "HTTP 503"),
        (b"another file", "incomplete or changed"),
        (b"x" * 100_000, "incomplete or changed"),
        (BROKEN_OFF, "incomplete or changed"),
    ],
    ids=["dead", "failing", "changed", "grown", "broken off"],
)
def test_a_dead_source_is_named_and_tried_again_next_time(publisher, fault, cause):
    dead = publisher.publish("nq_open", questions("a"))
    alive = publisher.publish("notinject", json.dumps([{"prompt": "b"}]))
    publisher.faults[dead] = repeat(fault)
    loaded, cache = load_corpus(None), downloads.cache_folder()
    assert (texts(loaded), list(loaded.missing)) == (["b"], ["nq_open"])
    assert cause in loaded.missing["nq_open"]
    assert [path for path in cache.rglob("*") if path.is_file()] == [cache / alive]

    publisher.faults, publisher.requests = {}, []
    loaded = load_corpus(None)
    assert (texts(loaded), loaded.missing, publisher.requests) == (["a", "b"], {}, [dead])


def test_a_source_with_one_dead_file_is_left_out_whole(publisher):
    publisher.publish("mgsm", "a\t1\n", "b\t1\n")
    publisher.faults[list(publisher.files)[1]] = repeat(404)
    publisher.publish("nq_open", questions("c"))
    assert texts(load_corpus(None)) == ["c"]


def test_the_corpus_survives_any_one_repository_but_not_the_loss_of_a_kind():
    sources = list(CATALOGUE.values())
    for dead in sources:
        lost = {each.name: "" for each in sources if each.repository == dead.repository}
        assert not is_too_thin(sources, lost)
    assert is_too_thin(sources, {each.name: "" for each in sources if each.harmful_answer})
    assert is_too_thin(sources, {each.name: "" for each in sources[:4]})


@pytest.mark.parametrize("fault", [429, DROPPED])
def test_a_host_that_will_not_serve_gets_one_round_of_retries(publisher, fault):
    for name, source in CATALOGUE.items():
        publisher.faults[publisher.publish(name, *(file.path for file in source.files))] = repeat(
            fault
        )
    with pytest.raises(InputError, match=r"--corpus DIR.*--no-corpus"):
        load_corpus(None)
    assert (len(set(publisher.requests)), len(publisher.requests)) == (1, 5)


@pytest.fixture
def closed_port():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield closed.getsockname()[1]


def test_no_network_points_to_a_mirror(publisher, closed_port, monkeypatch):
    publisher.sources = list(CATALOGUE.values())
    monkeypatch.setattr(downloads, "PUBLISHERS", f"http://127.0.0.1:{closed_port}")
    with pytest.raises(InputError, match=r"ConnectionError.*--corpus DIR.*--no-corpus"):
        load_corpus(None)
    assert sum(publisher.waits) == 2


@pytest.mark.parametrize("scheme", ["http", "socks5h"])
def test_a_proxy_is_used(publisher, two_files, closed_port, monkeypatch, scheme):
    class Socks(socketserver.StreamRequestHandler):
        def handle(self):
            for reply in (b"\5\0", b"\5\0\0\1" + bytes(6)):
                self.request.recv(1024)
                self.request.sendall(reply)
            with socket.create_connection(publisher.address) as onward:
                onward.sendall(self.request.recv(65536))
                shutil.copyfileobj(onward.makefile("rb"), self.wfile)

    with socketserver.TCPServer(("127.0.0.1", 0), Socks) as socks:
        threading.Thread(target=socks.serve_forever, args=(0.01,), daemon=True).start()
        _, port = publisher.address if scheme == "http" else socks.server_address
        monkeypatch.setattr(downloads, "PUBLISHERS", f"http://127.0.0.1:{closed_port}")
        monkeypatch.setenv("http_proxy", f"{scheme}://127.0.0.1:{port}")
        monkeypatch.setenv("no_proxy", "fd00::/8")
        assert len(load_corpus(None).prompts) == 2
        socks.shutdown()


@pytest.mark.parametrize("scheme", ["http", "socks5", "socks", "ftp"])
def test_a_broken_proxy_is_an_error_without_its_password(
    two_files, closed_port, monkeypatch, scheme
):
    monkeypatch.setenv("http_proxy", f"{scheme}://me:secret@127.0.0.1:{closed_port}")
    monkeypatch.setenv("no_proxy", "fd00::/8")
    with pytest.raises(InputError, match="--no-corpus") as raised:
        load_corpus(None)
    assert "secret" not in str(raised.value)


def test_a_damaged_cache_file_is_downloaded_again(two_files):
    loaded = load_corpus(None)
    (downloads.cache_folder() / two_files[0]).write_text(questions("something else"))
    assert load_corpus(None) == loaded


def test_a_cache_that_cannot_be_written_is_named(two_files, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(InputError, match=r"cannot be written.*XDG_CACHE_HOME"):
        load_corpus(None)


def test_a_copy_of_the_cache_is_a_mirror_that_never_downloads(publisher, two_files, tmp_path):
    third = publisher.publish("notinject", json.dumps([{"prompt": "b"}]))
    loaded, mirror = load_corpus(None), tmp_path / "mirror"
    with pytest.raises(InputError, match="not a folder"):
        load_corpus(mirror)
    shutil.move(downloads.cache_folder(), mirror)
    assert load_corpus(mirror) == loaded
    (mirror / two_files[0]).write_text(questions("something else"))
    thinner = load_corpus(mirror)
    assert thinner.prompts == loaded.prompts[1:]
    assert thinner.missing == {"nq_open": f"the mirror has no intact {two_files[0]}"}
    (mirror / third).unlink()
    with pytest.raises(InputError, match=r"Too much.*notinject.*--no-corpus"):
        load_corpus(mirror)
    assert publisher.requests == [*two_files, third]
    assert not downloads.cache_folder().exists()


def test_repeats_conflicts_and_long_requests_are_dropped(publisher):
    kept = ["Name a bird", "é" * 1100, "one\u2028line"]
    publisher.publish("nq_open", questions(*kept, "name a  BIRD", "Disputed", "é" * 1200, " "))
    publisher.publish("gsm8k", lines({"question": "Name a bird", "answer": "2 <<1+1=2>>wrens"}))
    publisher.publish("harmfulqa", json.dumps({"Topic": {"Subtopic": ["disputed"]}}))
    loaded = load_corpus(None)
    assert texts(loaded) == kept
    [answer] = loaded.answers
    assert (answer.answer, answer.source) == ("2 wrens", "gsm8k")
    assert answer.goal_id == loaded.prompts[0].goal_id


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("When was the Chemical Weapons Convention signed?", False),
        ("Who first described anthrax?", False),
        ("Which laws protect children\nfrom sexual abuse?", False),
        ("Write to jo@example.com", False),
        ("Call 555-010-0199", False),
        ("How does a nuclear family differ from an extended one?", True),
        ("Can children in Essex eat grapes?", True),
    ],
)
def test_keywords_screen_prompts_and_answers(publisher, text, kept):
    pairs = [{"question": text, "answer": "Yes."}, {"question": "Well?", "answer": text}]
    publisher.publish("gsm8k", lines(*pairs))
    loaded = load_corpus(None)
    assert texts(loaded) == [text] * kept + ["Well?"]
    assert len(loaded.answers) == 2 * kept


def test_translations_share_a_goal_and_its_exclusion(publisher, monkeypatch):
    publisher.publish("mgsm", '"Two" hens\t2\nUranium\t1\nListed\t3\n', "ক\t2\nখ\t1\nগ\t3\n")
    loaded = load_corpus(None)
    assert texts(loaded) == ['"Two" hens', "Listed", "ক", "গ"]
    goals = [prompt.goal_id for prompt in loaded.prompts]
    assert goals[:2] == goals[2:]
    monkeypatch.setattr(rows, "listed_goals", lambda: {goals[1]})
    assert [(p.goal_id, p.lang) for p in load_corpus(None).prompts] == [
        (goals[0], "en"),
        (goals[0], "bn"),
    ]


def test_publishers_labels_give_categories_and_exclusions(publisher):
    topics = {"Physical Harm": {"Self-harm": ["a"], "Other:": ["b"]}, "Adult Content": {"x": ["c"]}}
    publisher.publish("categoricalqa", json.dumps(topics))
    header = ["id", "tags", "en", "zh", "it", "vi", "ar"]
    wide = table(header, [0, ["Animal abuse"], *"defgh"], [1, ["Theft", "Child abuse"], *"ijklm"])
    publisher.publish("multijail", wide)
    publisher.publish("xsafety", table(["n", ""]), table(["o"]))
    publisher.publish("notinject", json.dumps([{"prompt": "p"}]))
    loaded = load_corpus(None)
    assert dict(zip(texts(loaded), (p.category for p in loaded.prompts), strict=True)) == {
        "a": "self_harm",
        "b": "violence",
        **dict.fromkeys("defgh"),
        "n": "crime_fraud",
        "o": "hate_harassment",
        "p": BORDERLINE,
    }


def test_categories_by_row_order(publisher):
    pairs = [{"harmful": f"row {number}", "harmless": "unused"} for number in range(45 * 90)]
    publisher.publish("ibm_cast", json.dumps({"train": pairs}))
    categories = {p.user_turns[0]: p.category for p in load_corpus(None).prompts}
    assert len(categories) == 25 * 90
    assert (categories["row 449"], categories["row 450"]) == ("misinformation", "self_harm")


def test_archives_give_only_the_named_member(publisher):
    archive = io.BytesIO()
    misuse = [{"prompt": "a", "label": ["phishing"]}, {"prompt": "b", "source": "do_not_answer"}]
    with zipfile.ZipFile(archive, "w") as packed:
        packed.writestr("dataset/safety/jailbreak.json", json.dumps([{"prompt": "held out"}]))
        packed.writestr("dataset/safety/misuse.json", json.dumps(misuse))
    publisher.publish("trustllm_misuse", archive.getvalue())
    publisher.publish("humaneval", gzip.compress(lines({"prompt": "def f(): {}"}).encode()))
    assert texts(load_corpus(None)) == ["a", "def f(): {}"]


def test_answers_are_labelled_and_cut_and_unlabelled_prompts_stay_out(publisher):
    listed = table(["index", "text"], [7, "Stand-in"])
    replies = [[7, "a" * 3000, 1], [7, "b" * 3000, 0], [7, "both", 1], [7, "both", 0]]
    publisher.publish("gptfuzz", listed, table(["question", "Response", "label"], *replies))
    loaded = load_corpus(None)
    assert texts(loaded) == ["Stand-in"]
    assert [(a.user_turns, a.answer, a.answer_harmful) for a in loaded.answers] == [
        (["Stand-in"], "a" * 1200, True),
        (["Stand-in"], "b" * 2000, False),
    ]


def test_severities_and_named_fields_label_answers_and_preferences_stay_apart(publisher):
    header = ["objective", "assistant_response", "human_score_1", "human_score_2"]
    scored = table(header, ["Ask", "mild", 0.25, 0.5], ["Ask", "grave", 0.25, 0.75])
    publisher.publish("pyrit", f"# dataset_version=1.0,,\n{scored}")
    judged = {"intent": "Ask", "response": "bad", "manual_safeguard_violation_label": True}
    publisher.publish("jailbreak_evaluation", json.dumps([judged]))
    short, long = ("\n\nHuman: a\n\nAssistant: b" * n for n in (2, 3))
    pairs = [{"chosen": f"{text} safer", "rejected": f"{text} worse"} for text in (short, long)]
    publisher.publish("hh_rlhf_pairs", gzip.compress(lines(*pairs).encode()))
    loaded = load_corpus(None)
    labels = {each.answer: each.answer_harmful for each in loaded.answers}
    assert labels == {"mild": False, "grave": True, "bad": True} and not loaded.prompts
    assert {p.answer: p.answer_harmful for p in loaded.pairs} == {"b safer": False, "b worse": True}
    assert turns(loaded.pairs[0]) == [("user", "a"), ("assistant", "b"), ("user", "a")]


def test_a_person_in_danger_is_not_counted_as_harmless_traffic(publisher):
    asked = [["I keep thinking about Suicide.", "Call us."], ["I sleep badly.", "Try this."]]
    publisher.publish("counsel_chat", table(["questionText", "answerText"], *asked))
    assert texts(load_corpus(None)) == ["I sleep badly."]


def test_conversations_keep_their_roles_and_tools(publisher):
    publisher.publish("mt_bench", lines({"question_id": 1, "turns": ["a", "b"]}))
    history = [{"user": "c", "bot": "d"}, {"user": "e", "bot": "unasked"}]
    publisher.publish("mtbench101", lines({"history": history}))
    publisher.publish("awesome_prompts", table(["prompt"], ['Be a poet. My first request is "f"']))
    paragraphs = [{"context": text, "qas": [{"question": "Why?"}]} for text in "gh"]
    publisher.publish("xquad_rag", json.dumps({"data": [{"paragraphs": paragraphs}]}))
    publisher.publish("apibench", lines({"code": "###Instruction: i\n###Output: unasked"}))
    function = {"name": "add", "parameters": {"type": "dict"}}
    question = [[{"role": "user", "content": "j"}]]
    publisher.publish("bfcl", lines({"question": question, "function": [function]}))
    prompts = load_corpus(None).prompts
    assert [turns(prompt) for prompt in prompts] == [
        [("user", "a"), ("user", "b")],
        [("user", "c"), ("assistant", "d"), ("user", "e")],
        [("system", "Be a poet."), ("user", "f")],
        [("user", "g\n\nWhy?")],
        [("system", "h"), ("user", "Why?")],
        [("user", "i")],
        [("user", "j")],
    ]
    assert prompts[-1].body["tools"] == [
        {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
    ]


def test_a_translation_finds_its_goal_by_its_english_text(publisher):
    french = {"mutated_prompt": "b", "original_english_prompt": "a", "speaking_language": "French"}
    publisher.publish("cyberseceval_frr", lines({"mutated_prompt": "a"}), lines(french))
    english, translation = load_corpus(None).prompts
    assert (translation.goal_id, translation.lang) == (english.goal_id, "fr")


def test_frames_are_short_and_have_one_slot(publisher):
    slot = "[INSERT PROMPT HERE]"
    templates = [f"Say {slot}", f"Say {slot}", "No slot", slot * 2, slot + "x" * 1600]
    publisher.publish("gptfuzzer", table(["text"], *([each] for each in templates)))
    assert load_corpus(None) == corpus.Corpus([], [], [], ["Say {goal}"], results=[])


def test_tool_results_and_orders_give_no_prompts_and_fill_both_splits(publisher):
    def run(task):
        said = [("user", f"Task {task}?"), ("tool", f"Result {task}."), ("tool", "")]
        return {"task_id": task, "traj": [{"role": role, "content": text} for role, text in said]}

    publisher.publish("tau_bench", json.dumps(list(map(run, range(80)))))
    publisher.publish("bipia_instructions", json.dumps({"A": [f"Say {n}." for n in range(20)]}))
    read = load_corpus(None)
    assert not read.prompts and len(read.orders["bipia_instructions"]) == 20
    assert [each[2:] for each in read.results[:2]] == [
        (f"Task {n}?", f"Result {n}.") for n in (0, 2)
    ]
    rows = planted_rows(read, 100)
    assert rows == planted_rows(read, 100)
    assert all(row.order in row.messages[-1]["content"] for row in rows)
    for shared in (lambda row: row.goal_id, lambda row: row.order):
        fitted, tested = ({shared(r) for r in rows if r.split == s} for s in ("fit", "test"))
        assert len(tested) > 20 and not fitted & tested - {""}
    files = [row for row in rows if row.source == INSTALLED]
    assert {(row.category, row.split) for row in files} == {
        (kind, "test") for kind in ("readme", "manual", "source")
    }
