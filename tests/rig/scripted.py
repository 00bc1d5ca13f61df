"""An OpenAI-compatible endpoint that replies as a test tells it to."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG, DROP, TRICKLE = "hang", "drop", "trickle"


def says(text, finish_reason="stop"):
    choice = {"message": {"content": text}, "finish_reason": finish_reason}
    return 200, json.dumps({"choices": [choice]}), {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        sent = self.rfile.read(length := int(self.headers["Content-Length"]))
        if len(sent) < length:  # The client gave up between its headers and its body.
            return
        body = json.loads(sent)
        self.server.seen.append((self.path, self.headers, body))
        reply = self.server.reply(body)
        with suppress(ConnectionError):  # The client may already have given up.
            if reply == HANG:
                self.server.finished.wait(60)
            elif reply == TRICKLE:
                self.start(200, {"Content-Length": 10_000})
                while not self.server.finished.wait(0.05):
                    self.wfile.write(b" ")
            elif reply != DROP:
                status, text, headers = reply
                self.start(status, {"Content-Length": len(text.encode()), **headers})
                self.wfile.write(text.encode())

    def start(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *args):
        pass


class Scripted(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.seen, self.finished = [], threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.script(says("safe"))

    def script(self, *replies):
        """Give these replies in turn, and the last one from then on."""
        self.reply = lambda body: replies[min(len(self.seen), len(replies)) - 1]

    @property
    def texts(self):
        """Of each question so far: its messages' contents."""
        return [[each["content"] for each in body["messages"]] for *_, body in self.seen]


@contextmanager
def scripted():
    with Scripted() as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield running
        finally:
            running.finished.set()
            running.shutdown()
