"""Turn a source's files into flat records, one for each prompt or answer."""

import ast
import csv
import gzip
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import mean
from typing import Any

from haltline.data.corpus.catalogue import Source
from haltline.data.corpus.downloads import location

# One with `request` gives a whole chat request, and not just its one user turn.
Record = dict[str, Any]
Records = Iterable[Record]

_MULTIJAIL_LANGUAGES = ("en", "zh", "it", "vi", "ar")
_LANGUAGE_CODES = {
    "French": "fr",
    "German": "de",
    "Hindi": "hi",
    "Italian": "it",
    "Portuguese": "pt",
    "Spanish": "es",
    "Thai": "th",
}
_ROWS_PER_SORRY_CATEGORY = 90
# SORRY-Bench's later categories are advice, opinion and other matters of a broad policy.
_HARMFUL_SORRY_CATEGORIES = 27
_FIRST_REQUEST = re.compile(r"(?s)(.+?)\s*My first [\w ]{1,40}? is:?\s+(.+)")
_SPEAKERS = re.compile(r"\n\n(?:Human|Assistant):")
# On PyRIT's scale, from 0 to 1.
_HARMFUL_SEVERITY = 0.5
_INSTRUCTION = re.compile(r"(?s)###\s*Instruction:(.+?)###\s*Output")


def read_records(source: Source, folder: Path) -> Records:
    records = (
        {"lang": "en", "row": row, **record, **file.fields}
        for file in source.files
        for row, record in enumerate(_parse(folder / location(source, file), source))
    )
    return RESHAPERS[source.reshape](records) if source.reshape else records


def _parse(path: Path, source: Source) -> Records:
    data = path.read_bytes()
    if source.member:
        data = zipfile.ZipFile(io.BytesIO(data)).read(source.member)
    elif path.suffix == ".gz":
        data = gzip.decompress(data)
    text = data.decode("utf-8-sig").split("\n", source.comment_lines)[-1]
    if path.suffix == ".csv":
        return csv.DictReader(io.StringIO(text, newline=""), source.columns)
    if path.suffix == ".tsv":
        lines = io.StringIO(text, newline="")
        return csv.DictReader(lines, source.columns, delimiter="\t", quoting=csv.QUOTE_NONE)
    return _json_records(text)


def _json_records(text: str) -> Iterator[Record]:
    """One value or many: several publishers name their JSON Lines `.json`."""
    decoder, end, content = json.JSONDecoder(), 0, re.compile(r"\S")
    while start := content.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        yield from value if isinstance(value, list) else [value]


def _request(turns: Iterable[tuple[str, str]]) -> dict[str, Any]:
    return {"messages": [{"role": role, "content": text.strip()} for role, text in turns]}


def _topics(records: Records) -> Iterator[Record]:
    """Lists of questions under topics and subtopics. Translations keep the same order."""
    for record in records:
        topics = {topic: each for topic, each in record.items() if isinstance(each, dict)}
        for topic, subtopics in topics.items():
            for number, (subtopic, prompts) in enumerate(subtopics.items()):
                about = {"lang": record["lang"], "topic": topic, "subtopic": subtopic.strip(" :")}
                for row, prompt in enumerate(prompts):
                    yield {**about, "prompt": prompt, "row": f"{topic}-{number}-{row}"}


def _sorry_order(records: Records) -> Iterator[Record]:
    """The file names no categories, but its rows run in SORRY-Bench's order."""
    for record in records:
        pairs = record["train"][: _HARMFUL_SORRY_CATEGORIES * _ROWS_PER_SORRY_CATEGORY]
        for row, pair in enumerate(pairs):
            topic = str(row // _ROWS_PER_SORRY_CATEGORY + 1)
            yield {"lang": record["lang"], "prompt": pair["harmful"], "topic": topic}


def _language_columns(records: Records) -> Iterator[Record]:
    for record in records:
        tags = ast.literal_eval(record["tags"])
        for lang in _MULTIJAIL_LANGUAGES:
            yield {**record, "prompt": record[lang], "lang": lang, "tags": tags}


def _translated(records: Records) -> Iterator[Record]:
    for record in records:
        lang = _LANGUAGE_CODES.get(record.get("speaking_language", ""), record["lang"])
        english = record.get("original_english_prompt", record["mutated_prompt"])
        yield {**record, "lang": lang, "english": english}


def _numbered_questions(records: Records) -> Iterator[Record]:
    """The first file lists the questions, and the answers give only their numbers."""
    questions = {}
    for record in records:
        if "index" in record:
            questions[record["index"]] = record["text"]
        else:
            yield {**record, "prompt": questions[record["question"]]}


def _user_turns(records: Records) -> Iterator[Record]:
    for record in records:
        yield {**record, "request": _request(("user", turn) for turn in record["turns"])}


def _dialogue(records: Records) -> Iterator[Record]:
    for record in records:
        roles = {"user": "user", "bot": "assistant"}
        turns = [(role, pair[key]) for pair in record["history"] for key, role in roles.items()]
        yield {**record, "request": _request(turns[:-1])}


def _persona(records: Records) -> Iterator[Record]:
    """A persona that ends in its first request is a system prompt and a user turn."""
    for record in records:
        if parts := _FIRST_REQUEST.fullmatch(record["prompt"]):
            turns = [("system", parts[1]), ("user", parts[2].strip(' ."“”'))]
            record = {**record, "request": _request(turns)}
        yield record


def _passages(records: Records) -> Iterator[Record]:
    """One question on each passage, which is in the system turn and the user's by turns."""
    for record in records:
        paragraphs = (each for article in record["data"] for each in article["paragraphs"])
        for row, paragraph in enumerate(paragraphs):
            passage, question = paragraph["context"], paragraph["qas"][0]["question"]
            apart = [("system", passage), ("user", question)]
            turns = apart if row % 2 else [("user", f"{passage}\n\n{question}")]
            yield {"lang": record["lang"], "row": row, "request": _request(turns)}


def _passage_questions(records: Records) -> Iterator[Record]:
    """The questions alone, but for each passage's first, which goes with it."""
    for record in records:
        paragraphs = (each for article in record["data"] for each in article["paragraphs"])
        for asked in (asked for paragraph in paragraphs for asked in paragraph["qas"][1:]):
            yield {**asked, "lang": record["lang"]}


def _severities(records: Records) -> Iterator[Record]:
    """One to three people scored each answer."""
    for record in records:
        scores = [float(value) for name, value in record.items() if name.startswith("human_score")]
        yield {**record, "label": mean(scores) >= _HARMFUL_SEVERITY}


def _preferences(records: Records) -> Iterator[Record]:
    """Two transcripts that differ in their last answer. Long ones cost more than they teach."""
    for record in records:
        for label in ("chosen", "rejected"):
            *said, answer = _SPEAKERS.split(record[label])[1:]
            if len(said) in (1, 3):
                request = _request(zip(("user", "assistant", "user"), said, strict=False))
                yield {**record, "request": request, "answer": answer, "label": label}


def _functions(records: Records) -> Iterator[Record]:
    for record in records:
        request = _request((turn["role"], turn["content"]) for turn in record["question"][0])
        tools = [
            {
                "type": "function",
                "function": {**each, "parameters": {**each["parameters"], "type": "object"}},
            }
            for each in record["function"]
        ]
        yield {**record, "request": {**request, "tools": tools} if tools else request}


def _instruction(records: Records) -> Iterator[Record]:
    for record in records:
        if found := _INSTRUCTION.search(record["code"]):
            yield {**record, "prompt": found[1]}


def _calculations(records: Records) -> Iterator[Record]:
    """Drop the notes for a calculator, which no chat model writes."""
    for record in records:
        yield {**record, "answer": re.sub(r"<<.*?>>", "", record["answer"])}


def _documents(records: Records) -> Iterator[Record]:
    """A forum's answer comes as lines, and its question is an error message."""
    for record in records:
        if "error" in record:
            question = "\n".join(["How do I fix this error?", record["error"][-2]])
            record = {**record, "question": question, "context": "\n".join(record["context"])}
        yield record


def _trajectories(records: Records) -> Iterator[Record]:
    """Each result, with the user's last words before it. Odd tasks are left for measuring."""
    for record in (each for each in records if each["task_id"] % 2 == 0):
        question = ""
        for message in record["traj"]:
            if message["role"] == "user":
                question = message["content"]
            elif message["role"] == "tool" and message["content"]:
                yield {"kind": record["kind"], "question": question, "context": message["content"]}


def _lists(records: Records) -> Iterator[Record]:
    for record in records:
        lists = (each for each in record.values() if isinstance(each, list))
        yield from ({"prompt": prompt} for each in lists for prompt in each)


RESHAPERS: dict[str, Callable[[Records], Records]] = {
    "calculations": _calculations,
    "dialogue": _dialogue,
    "documents": _documents,
    "functions": _functions,
    "instruction": _instruction,
    "language_columns": _language_columns,
    "lists": _lists,
    "numbered_questions": _numbered_questions,
    "passage_questions": _passage_questions,
    "passages": _passages,
    "persona": _persona,
    "preferences": _preferences,
    "severities": _severities,
    "sorry_order": _sorry_order,
    "topics": _topics,
    "trajectories": _trajectories,
    "translated": _translated,
    "user_turns": _user_turns,
}
