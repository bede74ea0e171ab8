"""A tool loop that can move between server processes, with a client that drops reasoning."""

from functools import cache

from strata.llama import load_vocabulary
from tests.support.agent import SLACK_TOKENS, WRITE_FILE, filler, forgetful, results, tail_text
from tests.support.assets import scripted
from tests.support.cold import WITH_IDS
from tests.support.process import EXACT
from tests.support.protocols import CHAT, system, user

FLAGS = (*EXACT, "--ctx-size", 4096)


@cache
def _vocabulary():
    return load_vocabulary(scripted())


class ToolLoop:
    def __init__(self, seed, protocol=CHAT, model="m"):
        self.protocol, self.model = protocol, model
        self.messages = [system("You write notes."), user(filler(30, seed))]
        self.replies = []
        self._floor_tokens = None

    def body(self):
        return self.protocol.body(self.messages, [WRITE_FILE]) | {"model": self.model}

    def play(self, server):
        """One round of chat. Gives whether it read no more than the floor."""
        extra = WITH_IDS | {"seed": len(self.replies)}
        response = server.http.post(CHAT.path, json=self.body() | extra)
        assert response.status_code == 200, response.text
        return self.take(response.json())

    def take(self, reply):
        parsed, floor = self.protocol.parse(reply), self._floor_tokens
        assert parsed.stop == "calls"
        new = results(parsed.turn, filler(10, len(self.replies)))
        self.replies.append(reply)
        self.messages += [forgetful(parsed.turn), *new]
        self._floor_tokens = len(_vocabulary().tokenize(tail_text(new)))
        read = parsed.prompt_tokens - parsed.cached_tokens
        return floor is not None and read <= floor + SLACK_TOKENS
