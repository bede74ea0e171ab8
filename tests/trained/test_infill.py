"""`/infill` beside llama-server's, on a fixture."""

from tests.service.test_infill import FILES, GAP, MARKERS, VIM
from tests.support.assets import scripted
from tests.support.server import serve
from tests.trained.peer import llama_server


def test_the_prompt_and_the_reply_are_those_of_llama_server():
    model = scripted("attention", template="empty", markers=MARKERS)
    # The fixture's script starts at a line's end, and chooses each word by the whole prompt.
    body = GAP | VIM | {"input_extra": FILES[:3], "top_k": 1, "n_predict": 12}
    with serve(model) as server, llama_server(model, "-c", 4096, "-fa", "off") as peer:
        ours, theirs = (each.http.post("/infill", json=body).json() for each in (server, peer))
        assert server.text_of(server.last.prompt_ids.tolist()) == theirs["prompt"]
    same = "content", "stop_type", "tokens_evaluated", "tokens_predicted", "tokens_cached"
    assert [ours[name] for name in same] == [theirs[name] for name in same]
    assert ours.keys() - theirs.keys() == {"strata"}
