from strata.prompt.normalise import normalise
from strata.request import Message, ToolCall


def turn(*ids):
    return Message("assistant", calls=tuple(ToolCall(id, "grep", "{}") for id in ids))


def result(id, text, **fields):
    return Message("tool", text, call_id=id, **fields)


def outline(messages):
    return [(message.role, message.text) for message in normalise(messages)]


def test_results_without_distinct_ids_go_by_order():
    for id in ("", "same"):
        made, first, second = normalise([turn(id, id), result(id, "1"), result(id, "2")])
        assert [first.call_id, second.call_id] == [call.id for call in made.calls]
        assert (first.text, second.text) == ("1", "2")
        assert first.call_id != second.call_id


def test_results_come_before_a_message_between_them():
    messages = [turn("a", "b"), result("b", "2"), Message("user", "Hi"), result("a", "1")]
    assert outline(messages)[1:] == [("tool", "1"), ("tool", "2"), ("user", "Hi")]


def test_a_missing_result_has_a_stand_in_that_keeps_the_others_in_place():
    _, *answers = normalise([turn("a", "b", "c"), result("b", "2")])
    assert [(m.call_id, m.text) for m in answers] == [
        ("a", "Error: call 1 of 3 gave no result. The next result answers call 2."),
        ("b", "2"),
        ("c", "Error: call 3 of 3 gave no result."),
    ]


def test_a_late_result_is_kept_as_a_user_message():
    messages = [turn("a"), Message("user", "Next"), turn("b"), result("a", "late")]
    assert outline(messages)[-1] == ("user", "Tool result:\nlate")


def test_a_failed_result_says_so():
    assert outline([turn("a"), result("a", "no file", is_error=True)])[1][1] == "Error: no file"


def test_a_billing_line_alone_leaves_no_system_message():
    messages = [Message("system", "x-anthropic-billing-header: a=1;"), Message("user", "Hi")]
    assert outline(messages) == [("user", "Hi")]
