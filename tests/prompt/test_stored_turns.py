"""A turn stored under schema 1 is found and continued by every later release.

This pins the payload and everything that goes into the history's hash. Never regenerate the row.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

from strata.llama import load_vocabulary
from strata.prompt import PromptBuilder, PromptInputs
from strata.request import Conversation, Message, Scope, Tool, ToolCall
from strata.settings import Settings
from strata.store import RecordStore
from strata.template import load_format
from tests.support.assets import vocabulary_path

TEMPLATE = """
{%- for tool in tools %}{{ tool.function.description }}{% endfor %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
<|im_end|>{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
ASKED = (Message("system", "Be brief."), Message("user", "List."))
TOOLS = (Tool("ls", "Lists."),)
SCOPE = Scope("owner", "salt").key
ROW = (
    "turn",
    bytes.fromhex("c2528a45f1d197636b0e580db537a7b9"),
    bytes.fromhex("ee1f74b77ec1c7f187855d6635c21598"),
    None,
    0,
    bytes.fromhex(
        "d89300000d0000005c500200f4220000c6000000660d0000562600000d0000005d5002005c50020068030000"
        "c6000000540300000d0000005d5002005c500200232d0100c6000000a3440000430000004e0f0000f1680000"
        "f80600005c370000753400001f5b01005e020000b40c00007a12000096080000f23f00002d57000040000000"
        "14030000100000000d3200005c370000753400001d000000"
    ),
    '["call_1"]',
    bytes.fromhex(
        "8cab7265706c795f737461727412ac7468696e6b696e675f656e6416a87468696e6b696e67a6636c6f736564"
        "a577686f6c65c3a9726561736f6e696e67a853616d706c65642ea5746578747390a563616c6c739183a26964"
        "a663616c6c5f31a46e616d65a26c73a9617267756d656e7473a77b2261223a317dab63616c6c5f6c6162656c"
        "7391a0a76f70656e696e67b63c7c696d5f73746172747c3e617373697374616e740aa9746f6f6c735f6b6579"
        "d9203531663339353463313862633438386131663037306564356264313161346632a5746f646179aa323032"
        "362d31322d3235a6646967657374c4103b4d182b401b20aa7cf2eae618ed42e1"
    ),
    bytes.fromhex("16226bff6916d5ae"),
)


def test_a_turn_of_schema_1_is_continued(tmp_path):
    settings = Settings(model=Path(), cache_dir=tmp_path)
    vocabulary = load_vocabulary(vocabulary_path("qwen35"))
    RecordStore(settings).close()
    with closing(sqlite3.connect(tmp_path / "records.sqlite3")) as database, database:
        database.execute("PRAGMA user_version = 1")
        database.execute(f"INSERT INTO records VALUES ({', '.join('?' * len(ROW))})", ROW)

    with closing(RecordStore(settings)) as records:
        chat_format = load_format(vocabulary, TEMPLATE, settings)
        builder = PromptBuilder(PromptInputs(vocabulary, chat_format, records, False, 1000), True)
        turn = Message("assistant", calls=(ToolCall("call_1", "ls", '{"a": 1}'),))
        result = Message("tool", "None.", call_id="call_1")
        prompt = builder.build(Conversation((*ASKED, turn, result), TOOLS), SCOPE)
    assert prompt.match == "tool-output-ids"
    assert b"Sampled." in b"".join(map(vocabulary.piece, prompt.ids.tokens))
