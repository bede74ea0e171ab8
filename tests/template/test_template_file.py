"""`--chat-template-file`, as editors save it."""

from pathlib import Path

import pytest

from strata.errors import StartupError
from strata.request import Conversation
from strata.settings import Settings
from strata.template import load_format
from strata.template.format import Frame
from strata.template.probing import DAY, QUESTION
from tests.support.assets import template_path
from tests.support.replies import ByteVocabulary


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encoding_and_trailing_white_space_leave_the_prompt_alone(tmp_path, encoding, newline):
    path = tmp_path / "template.jinja"
    path.write_text(template_path("Qwen3.5-4B").read_text() + " \n\n", encoding, newline=newline)
    chat = load_format(ByteVocabulary(), None, Settings(model=Path(), chat_template_file=path))
    assert chat.whole([QUESTION], Frame([], chat.style(Conversation(())), DAY)) == (
        f"<|im_start|>user\n{QUESTION.text}<|im_end|>\n<|im_start|>assistant\n<think>\n"
    )


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "latin-1"])
def test_another_encoding_is_named_as_the_cause(tmp_path, encoding):
    path = tmp_path / "template.jinja"
    cause = "not UTF-8" if encoding == "latin-1" else "UTF-16 with no byte-order mark"
    path.write_text("{{ messages }}" + "é" * (encoding == "latin-1"), encoding)
    with pytest.raises(StartupError, match=f"{cause}.*: save it as UTF-8"):
        load_format(ByteVocabulary(), None, Settings(model=Path(), chat_template_file=path))
