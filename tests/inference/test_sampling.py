import asyncio
import threading

import pytest

from kernelbench_env.errors import HostError
from kernelbench_env.inference.policy import Sampling, SamplingError
from kernelbench_env.inference.servers import InferenceServer, ServerPool
from kernelbench_env.inference.tokenizer import ChatTokenizer, byte_tokenizer
from kernelbench_env.settings import EnvSettings, ServerSettings
from kernelbench_env.submission import extract_code
from tests.support.commands import records
from tests.support.inference import Generated, LoopbackServer, fake_logprob

SECRET = "sk-do-not-print-0123"
ASK = [{"role": "user", "content": "Write ModelNew."}]


async def connect(server, tokenizer):
    client = InferenceServer(ServerSettings(base_url=server.url), EnvSettings())
    await client.identify()
    await client.choose_api(tokenizer, Sampling(100, 1.0))
    return client


def saved_tokenizer(folder, template=None):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template or tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("kind", ["vllm", "llama", "generate"])
def test_groups_hold_the_sampled_tokens_and_their_logprobs(command, server, run_dir, kind):
    answers = ["correct 2", "wrong é"]
    status, _, err = command("process", server(*answers, kind=kind), group_size=10)
    assert status == 0, err
    assert "chat API" not in err
    [group] = records(run_dir / "groups.jsonl")
    tokenizer, said = byte_tokenizer(), []
    for tokens, mask, logprobs in zip(group["tokens"], group["masks"], group["inference_logprobs"], strict=True):
        start = mask.count(-100)
        assert tokenizer.decode(tokens[:start]).endswith("<|assistant|>\n")
        assert mask[start:] == tokens[start:]
        assert logprobs == [1.0] * start + [fake_logprob(token) for token in tokens[start:]]
        said.append(tokenizer.decode(tokens[start:]))
    assert sorted(said) == sorted(f"{answer}<|end|>" for answer in answers * 5)


def test_a_chat_api_gives_no_logprobs_and_one_warning(command, server, run_dir):
    status, _, err = command("process", server("correct 2", "wrong", kind="chat"), total_steps=2)
    assert status == 0
    assert err.count("carry no logprobs") == 1
    for group in records(run_dir / "groups.jsonl"):
        assert len(group["tokens"]) == 4
        assert group["inference_logprobs"] is None


def test_the_budget_fits_the_servers_context_and_cut_offs_are_reported(command, server, run_dir):
    status, _, err = command("process", server("x" * 9000, "correct 2", context=8000), ignore_cut_off=True)
    assert status == 0
    assert "Raise the inference server's context" in err
    assert "cut_off 0.5" in err
    [group] = records(run_dir / "groups.jsonl")
    assert [len(tokens) == 8000 for tokens in group["tokens"]] == [True, False] * 2
    assert group["overrides"] == [{"set_advantage_to_zero": True}, {}] * 2


def test_a_dead_server_is_an_error_before_the_scorer_starts(command, server):
    dead = server()
    dead.__exit__()
    status, _, err = command("process", dead)
    assert status == 1
    assert f"{dead.url} does not answer" in err
    assert "scorer" not in err


def test_a_wrong_model_name_lists_the_served_one(command, server):
    status, _, err = command("process", server(), "--openai.model_name", "other")
    assert status == 1
    assert err.endswith("does not list the model other. Set --openai.model_name to one that it serves: test-model\n")


def test_a_wrong_model_name_is_not_reported_as_a_missing_tokenizer(command, server, tmp_path):
    status, _, err = command("process", server(), "--openai.model_name", str(tmp_path), tokenizer_name="null")
    assert status == 1
    assert "does not list the model" in err
    assert "tokenizer" not in err


def test_a_url_without_v1_works(command, server):
    assert command("process", None, "--openai.base_url", server("wrong").url.removesuffix("v1"))[0] == 0


@pytest.mark.parametrize("failure", [401, 400, 503])
def test_a_key_that_the_server_echoes_is_not_printed(command, server, failure):
    failing = server()
    failing.fail_with = failure
    status, out, err = command("process", failing, "--openai.api_key", SECRET)
    assert status == 1
    assert f"HTTP {failure}" in err
    assert SECRET not in out + err


def test_a_good_key_is_sent_but_not_stored(command, server, run_dir):
    status, out, err = command("process", server("wrong", api_key=SECRET), "--openai.api_key", SECRET)
    assert status == 0
    assert SECRET not in out + err + "".join(path.read_text() for path in run_dir.iterdir())


def test_a_missing_tokenizer_names_the_setting(command, server, tmp_path):
    status, _, err = command("process", server(), tokenizer_name=tmp_path)
    assert status == 2
    assert "--env.tokenizer_name" in err


async def test_another_models_tokenizer_is_refused(tmp_path):
    class Other:
        def decode(self, tokens, **options):
            return "Hello there"

    with (
        LoopbackServer(Other(), lambda *request: [Generated([40, 41], [-1, -1], "stop")]) as server,
        pytest.raises(HostError, match="do not spell"),
    ):
        await connect(server, ChatTokenizer(saved_tokenizer(tmp_path)))


async def test_a_restart_of_the_server_is_waited_out(server):
    restarting, tokenizer = server("correct 2"), ChatTokenizer("bytes")
    client = await connect(restarting, tokenizer)
    restarting.__exit__()
    sampling = asyncio.create_task(client.sample(tokenizer.prompt("p", ASK), 2, Sampling(100, 1.0)))
    while not client.down:
        await asyncio.sleep(0.01)
    restarting.__enter__()
    assert [completion.text for completion in await sampling] == ["correct 2"] * 2


async def stalling(server, tokenizer, stalls):
    """A client with a short timeout, and the event that releases the requests for which `stalls` is true."""
    client = await connect(server, tokenizer)
    client._server = client._server.model_copy(update={"timeout": 0.2})
    respond, released = server.respond, threading.Event()

    def respond_late(path, body, key):
        if stalls(body):
            released.wait(60)
        return respond(path, body, key)

    server.respond = respond_late
    return client, released


async def test_a_request_that_always_times_out_on_a_healthy_server_is_given_up(server):
    tokenizer = ChatTokenizer("bytes")
    client, released = await stalling(server("correct 2"), tokenizer, lambda body: body["max_tokens"] == 100)
    with pytest.raises(SamplingError, match=r"Raise --openai\.timeout"):
        await asyncio.wait_for(client.sample(tokenizer.prompt("p", ASK), 1, Sampling(100, 1.0)), 50)
    released.set()


async def test_a_server_that_stalls_on_every_request_is_waited_out(server):
    tokenizer, asked = ChatTokenizer("bytes"), []
    client, released = await stalling(server("correct 2"), tokenizer, lambda body: not asked.append(body["max_tokens"]))
    sampling = asyncio.create_task(client.sample(tokenizer.prompt("p", ASK), 1, Sampling(100, 1.0)))
    while asked.count(100) < 5:  # more tries than a fault gets
        assert not sampling.done()
        await asyncio.sleep(0.01)
    released.set()
    assert [completion.text for completion in await sampling] == ["correct 2"]


@pytest.mark.parametrize("all_were_down", [False, True])
async def test_a_server_that_is_gone_for_good_holds_up_no_group(server, all_were_down):
    gone, other, tokenizer = server("wrong"), server("correct 2"), ChatTokenizer("bytes")
    clients = [await connect(each, tokenizer) for each in (gone, other)]
    gone.__exit__()
    other.fail_with = 503 if all_were_down else None
    sampling = asyncio.create_task(ServerPool(clients).sample(tokenizer.prompt("p", ASK), 2, Sampling(100, 1.0)))
    async with asyncio.timeout(60):
        while all_were_down and not (clients[1].down and clients[0].in_flight):
            await asyncio.sleep(0.01)
        other.fail_with = None
        assert [completion.text for completion in await sampling] == ["correct 2"] * 2


@pytest.mark.parametrize("thinking", [True, False])
async def test_code_is_not_taken_from_reasoning_that_the_template_opened(server, tmp_path, thinking):
    template = "{{ messages[0].content }}{% if enable_thinking %}<think>\n{% endif %}"
    tokenizer = ChatTokenizer(saved_tokenizer(tmp_path, template), thinking)
    client = await connect(server("```python\nclass ModelNew:\n    pass\n```\n" + "hmm " * 50), tokenizer)
    [completion] = await client.sample(tokenizer.prompt("p", ASK), 1, Sampling(100, 1.0))
    assert completion.cut_off
    assert (extract_code(completion.text) is None) == thinking


async def test_ids_that_leave_out_part_of_a_character_are_refused(server):
    lossy, tokenizer = server("a fox: \N{FOX FACE}", kind="llama"), ChatTokenizer("bytes")
    client = await connect(lossy, tokenizer)
    respond = lossy.respond

    def drop_a_byte(*request):
        status, answer = respond(*request)
        del answer["choices"][0]["logprobs"]["content"][-3]
        return status, answer

    lossy.respond = drop_a_byte
    with pytest.raises(SamplingError, match="leave out"):
        await client.sample(tokenizer.prompt("p", ASK), 1, Sampling(100, 1.0))


def test_a_server_that_refuses_every_problem_stops_the_run(command, server, run_dir):
    refusing = server("wrong")
    respond = refusing.respond
    refusing.respond = lambda path, body, key: (
        (400, {}) if len(body.get("prompt", ())) > 99 else respond(path, body, key)
    )
    status, _, err = command("process", refusing, total_steps=3)
    assert status == 1
    assert "groups in a row: HTTP 400" in err
    assert "server_error" in {outcome["dropped"] for outcome in records(run_dir / "outcomes.jsonl")}


def test_a_server_on_this_machine_is_not_reached_through_the_proxy(command, server, monkeypatch):
    proxy, asked = server(), []
    proxy.respond = lambda path, body, key: asked.append(path) or (502, {})
    monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert (command("process", server("wrong"))[0], asked) == (0, [])
