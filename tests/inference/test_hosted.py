"""Hosted chat APIs as teachers, each quirk in the form that its provider documents."""

import email.utils
import time

import pytest

from tests.support.commands import flags, records

CHAT = "/v1/chat/completions"


@pytest.fixture
def hosted(server):
    """`quirk(body)` gives the answer to a chat request, or None for the usual one."""

    def start(quirk, listing=None):
        api = server("correct 2", "wrong", kind="chat")
        respond = api.respond

        def with_quirk(path, body, key):
            odd = (
                quirk(body) if path == CHAT and "top_k" not in body else listing and path == "/v1/models" and listing()
            )
            return odd or respond(path, body, key)

        api.respond = with_quirk
        return api

    return start


def is_task(body):
    return "ModelNew" in body["messages"][-1]["content"]


def once(answer, when=is_task):
    pending = [answer]
    return lambda body: pending.pop() if pending and when(body) else None


def chat(content, reason, **message):
    return 200, {"choices": [{"message": {"content": content, **message}, "finish_reason": reason}]}


def statuses(run_dir):
    return {sample["verdict"]["status"] for sample in records(run_dir / "samples.jsonl")}


@pytest.mark.parametrize(
    "body",
    [
        {"error": {"code": 502, "message": "Provider returned error"}},
        {"error": {"code": 429, "message": "Rate limited upstream"}},
        {"error": "overloaded"},
        {"choices": [{"message": {"content": "Here is"}, "finish_reason": "error", "error": {"code": 502}}]},
        {"choices": [{"message": {"content": ""}, "finish_reason": "error"}]},
    ],
)
def test_an_error_inside_a_200_is_retried_and_never_graded(command, hosted, run_dir, body):
    status, _, err = command("process", hosted(once((200, body))))
    assert status == 0, err
    assert "an error inside HTTP 200" in err
    assert statuses(run_dir) == {"correct", "wrong"}


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        ((403, {"error": {"code": 403, "message": "Your input was flagged"}}), "was flagged"),
        ((200, {"choices": [{"message": {"content": None}, "finish_reason": "content_filter"}]}), "content filter"),
        (chat("Here is", "insufficient_system_resource"), "insufficient_system_resource"),
        (chat(None, "stop"), "no content"),
        (chat("", "stop", refusal="I cannot help"), "I cannot help"),
    ],
)
def test_one_refused_prompt_costs_one_group(command, hosted, run_dir, answer, reason):
    status, _, err = command("process", hosted(once(answer)), total_steps=1)
    assert status == 0, err
    assert reason in err
    assert [outcome["dropped"] for outcome in records(run_dir / "outcomes.jsonl")] == ["server_error", None]


@pytest.mark.parametrize(
    ("answer", "cut_off"),
    [
        (chat("Here is", "MAX_TOKENS"), True),
        (chat(None, "length"), True),
        (chat("No idea.", "end_turn", refusal=None), False),
        (chat("No idea.", None), False),
        (chat(None, "stop", reasoning="I give up."), False),
    ],
)
def test_what_the_model_itself_did_is_graded(command, hosted, run_dir, answer, cut_off):
    assert command("process", hosted(once(answer)), group_size=1)[0] == 0
    [sample] = records(run_dir / "samples.jsonl")
    assert (sample["verdict"]["status"], sample["cut_off"]) == ("no_code", cut_off)


@pytest.mark.parametrize(
    "error", [{"code": "rate_limit_exceeded"}, {"type": "rate_limit_error"}, {"status": "RESOURCE_EXHAUSTED"}]
)
def test_a_named_rate_limit_inside_a_200_is_waited_out(command, hosted, error):
    api = hosted(once((200, {"error": error}), bool))
    status, _, err = command("process", api)
    assert status == 0, err
    assert "Waiting for the inference server" in err


@pytest.mark.parametrize(("code", "as_date"), [(429, False), (429, True), (200, False)])
def test_retry_after_is_waited_for(command, hosted, code, as_date):
    def limited(body):
        if is_task(body):
            asked.append(time.time())
            when = email.utils.formatdate(asked[0] + 2, usegmt=True) if as_date else "1"
            return (code, {"error": "slow down"}, {"Retry-After": when}) if len(asked) == 1 else None

    asked = []
    assert command("process", hosted(limited), group_size=1)[0] == 0
    assert asked[1] - asked[0] >= 0.99


def test_a_rate_limit_at_start_up_is_waited_out(command, hosted):
    limit = (429, {"error": {"code": "rate_limit_exceeded"}})
    listings = [limit]
    status, _, err = command("process", hosted(once(limit, bool), lambda: listings and listings.pop()))
    assert status == 0, err
    assert err.count("Waiting for the inference server") == 2


@pytest.mark.parametrize("code", [401, 403])
def test_a_key_that_may_not_list_models_still_samples(command, hosted, code):
    api = hosted(lambda body: None, lambda: (code, {"error": "Missing scopes"}))
    assert command("process", api, *flags("openai", model_name="test-model"))[0] == 0


@pytest.mark.parametrize(
    "answer",
    [(429, {"error": {"code": "insufficient_quota"}}), (402, {"error": "no credits"}), (200, {"error": {"code": 402}})],
)
def test_an_empty_account_stops_the_run_which_can_then_go_on(command, hosted, run_dir, answer):
    api = hosted(once(answer))
    status, _, err = command("process", api, total_steps=1)
    assert status == 1
    assert "out of credit" in err
    assert command("process", api, total_steps=1)[0] == 0
    assert len(records(run_dir / "groups.jsonl")) == 1


@pytest.mark.parametrize(
    ("refuses", "changes", "sent"),
    [
        ({"temperature", "top_p"}, {"temperature": 0.7}, {"temperature": 0.7}),
        ({"temperature", "top_p"}, {"top_p": 0.9}, {"top_p": 0.9}),
        ({"temperature"}, {}, {}),
    ],
)
def test_a_setting_that_changes_nothing_is_left_out_where_it_is_refused(command, hosted, refuses, changes, sent):
    api = hosted(lambda body: (400, {"error": "not both"}) if refuses <= set(body) else None)
    assert command("process", api, **changes)[0] == 0
    assert {name: value for name, value in api.requests[-1].items() if name in ("temperature", "top_p")} == sent


def test_the_greeting_leaves_room_for_reasoning(command, hosted):
    def budget(body):
        if body.get("max_completion_tokens", 1e9) <= body["reasoning"]["max_tokens"]:
            return 400, {"error": "max_tokens must be greater than the thinking budget"}

    assert command("process", hosted(budget), max_reasoning_tokens=2000)[0] == 0


def test_the_refusal_that_matters_is_the_one_shown(command, hosted):
    api = hosted(lambda body: (400, {"error": "temperature must be 1"}) if body["temperature"] != 1 else None)
    status, _, err = command("evaluate", api, eval_temperature=0)
    assert status == 1
    assert err.endswith('test-model.\n  /chat/completions: HTTP 400 {"error": "temperature must be 1"}\n')
