"""Log-probabilities as chat gives them."""

from tests.api.wire import body, post, stream
from tests.support.assets import scripted
from tests.support.replies import every_logprob
from tests.support.server import serve


def spelled(entries):
    return b"".join(bytes(entry["bytes"]) for entry in entries).decode()


def test_the_contents_entries_are_its_own_tokens_in_a_reply_and_in_each_chunk():
    request = body("chat", logprobs=True, return_token_ids=True, reasoning_budget_tokens=2)
    with serve(scripted(width=128)) as server:
        server.say("a bYes 😀")
        [choice] = post(server, "chat", request)["choices"]
        server.say("a bYes 😀")
        chunks = [chunk["choices"][0] for chunk in stream(server, "chat", request)]
    assert spelled(choice["logprobs"]["content"]) == choice["message"]["content"] == "Yes 😀"
    assert spelled(choice["logprobs"]["reasoning_content"]) == "a b"
    assert [entry["id"] for entry in every_logprob(choice)] == choice["token_ids"]
    for chunk in filter(lambda chunk: chunk["logprobs"], chunks):
        assert spelled(chunk["logprobs"]["content"]) == chunk["delta"].get("content", "")
    streamed = [entry for chunk in chunks if chunk["logprobs"] for entry in every_logprob(chunk)]
    assert [entry["id"] for entry in streamed] == choice["token_ids"]
