import re

import pytest

from kernelbench_env.errors import InputError
from kernelbench_env.problems import load_problem
from kernelbench_env.settings import Config, EnvSettings, load_config, split_flags
from kernelbench_env.settings.atropos import AtroposSettings
from kernelbench_env.settings.inference import ServerSettings
from kernelbench_env.settings.loading import SECTIONS
from tests.support.commands import ROOT

SECRET = "sk-do-not-print-0123"


def from_flags(line):
    return load_config(None, split_flags(line.split())[0])


@pytest.fixture
def from_yaml(tmp_path):
    def load(text, line="", encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return load_config(str(tmp_path / "config.yaml"), split_flags(line.split())[0])

    return load


@pytest.mark.parametrize("name", [path.stem for path in (ROOT / "configs").glob("*.yaml")])
def test_shipped_configs_load_by_name_and_allow_8192_tokens(name):
    assert load_config(name).env.max_token_length == 8192


def test_flags_beat_the_file_and_reach_every_server(from_yaml):
    text = "env: {group_size: 2, seed: 5}\nopenai: [{base_url: 'a:1'}, {base_url: 'http://b:2/v1/'}]\nslurm: false"
    config = from_yaml(text, "--env.group_size=6 --openai.model_name m --slurm false")
    assert (config.env.group_size, config.env.seed) == (6, 5)
    assert [(s.base_url, s.model_name) for s in config.servers] == [("http://a:1", "m"), ("http://b:2/v1", "m")]


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("--env.worker_timeout -0.5", "worker_timeout", -0.5),
        ("--env.devices [cuda:6,cuda:7]", "devices", "cuda:6,cuda:7"),
        ("--env.problems 1", "problems", "1"),
        ("--env.thinking-mode --env.seed 1", "thinking_mode", True),
        ("--env.ensure_scores_are_not_same False", "ensure_scores_are_not_same", False),
        ("--env.replay null", "replay", None),
    ],
)
def test_flag_values(line, key, value):
    assert getattr(from_flags(line).env, key) == value


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(from_yaml, encoding):
    assert from_yaml("env:\r\n  problems: [1, 2]\r\nopenai:\r\n", encoding=encoding).env.problems == "1,2"


def test_keys_and_keywords_as_people_type_them(from_yaml):
    typed = "Env:\n\xa0\xa0Group-Size:\xa02\n  problems: Starter/ReLU\nOpenAI: [&a {API: Chat}, {<<: *a, timeout: 5}]"
    config = from_yaml(typed, "--ENV.Seed 3")
    assert (config.env.group_size, config.env.seed) == (2, 3)
    assert [server.api for server in config.servers] == ["chat", "chat"]
    assert load_problem(config.env.problems).id == "starter/relu"


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("--z 1 --b 'x y'", [], ["--z", "1", "--b", "x y"]),
        ("[--z 1, --b, x y, --c=x y, --d, 2]", [], ["--z", "1", "--b", "x y", "--c=x y", "--d", "2"]),
        ("--z", ["--train.vllm_args", "--b 1", "--train.vllm_args=--c"], ["--b", "1", "--c"]),
        ("", [], []),
    ],
)
def test_another_programs_flags_as_people_write_them(tmp_path, text, flags, words):
    (tmp_path / "config.yaml").write_text(f"train:\n  vllm_args: {text}")
    assert load_config(str(tmp_path / "config.yaml"), split_flags(flags)[0]).train.vllm_args == words


def test_the_keys_inside_a_subclasss_setting_stay_as_written(tmp_path):
    class Own(EnvSettings):
        table: dict

    (tmp_path / "config.yaml").write_text("Env:\n  Table: {Re-LU: {A: 1, a: 2}, 3: [{B-b: 4}]}")
    config = load_config(str(tmp_path / "config.yaml"), defaults=Config(Own(table={}), [ServerSettings()]))
    assert config.env.table == {"Re-LU": {"A": 1, "a": 2}, 3: [{"B-b": 4}]}


def test_a_bad_flag_is_not_blamed_on_the_file(from_yaml):
    with pytest.raises(InputError, match=r"^env\.seed"):
        from_yaml("env: {seed: 1}", "--env.seed x")


@pytest.mark.parametrize("url", ["v1/v1/", "HTTP://v1/V1", "http:/v1//v1", " http://v1/v1/chat/completions "])
def test_urls_as_people_type_them(url):
    assert ServerSettings(base_url=url).base_url == "http://v1/v1"


def test_an_empty_file_gives_the_defaults(from_yaml):
    assert from_yaml("") == load_config()


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("", "--env.grop_size 4", "env.grop_size: no such setting. Did you mean env.group_size?"),
        ("env: {model_name: m}", "", "Did you mean openai.model_name?"),
        ("group_size: 4", "", "Did you mean env.group_size?"),
        ("", "--evn.seed 1", "Did you mean env.seed?"),
        ("", "--env.group_size 0", "env.group_size: expected greater than or equal to 1"),
        ("", "--env.temperature nan", "env.temperature"),
        ("", "--env.language rust", "env.language"),
        ("", "--env.reward kevn", "env.reward: expected default, speedup, kevin"),
        ("", "--env.reward roofline --env.protocol kernelbench", "roofline needs protocol: strict"),
        ("", "--env.seed", "--env.seed needs a value"),
        ("", "--openai.base_url ftp://x", "openai.base_url: expected a URL"),
        ("env:\n  seed: 1\n  group_size: many", "", "config.yaml, line 3: env.group_size: expected"),
        ("\ngroup_size: 4", "", "config.yaml, line 2: group_size: no such setting"),
        ("openai:\n- timeout: 0\n- timeout: 1", "", "line 2: openai.timeout"),
        ("env: {seed: 1}\nenv: {group_size: 2}", "", "line 2: env is given twice"),
        ("", f"--env.scorer ftp://me:{SECRET}@host", "env.scorer: expected"),
        ("train: {vllm_args: {dtype: float32}}", "", "line 1: train.vllm_args: expected flags"),
        ("train: {vllm_args: [{--dtype: float32}]}", "", "train.vllm_args: expected flags"),
        ("train: {trainer_args: 5}", "", "train.trainer_args: expected flags"),
        ("train: {trainer_args: lr 5}", "", "train.trainer_args: expected flags"),
        (f"train: {{vllm_args: --hf-token {SECRET} --port 1}}", "", "set openai.base_url"),
        ("", "--train.trainer_args --training-step=9", "set env.total_steps"),
        ("env: 3", "", "env: expected `key: value` lines"),
        ("slurm: true", "", "slurm: only false"),
        (f"openai:\n  api_key: {SECRET}: x", "", "line 2: not valid YAML"),
        (f"openai:\n  api_key: [{SECRET}]", "", "openai.api_key"),
        (f"openai:\n  apikey: {SECRET}", "", "Did you mean openai.api_key?"),
    ],
)
def test_a_mistake_is_named(from_yaml, text, line, message):
    with pytest.raises(InputError, match=re.escape(message)) as raised:
        from_yaml(text, line)
    assert SECRET not in str(raised.value)


def test_a_missing_config_lists_the_shipped_ones():
    with pytest.raises(InputError, match="quickstart"):
        load_config("quikstart")


def test_secrets_are_not_stored():
    config = from_flags(f"--openai.api_key {SECRET} --openai.base_url http://me:{SECRET}@host/v1")
    assert SECRET not in str(config.without_secrets())


def test_every_atropos_key_is_accepted():
    from atroposlib.envs.base import APIServerConfig, BaseEnvConfig

    assert set(AtroposSettings.model_fields) == set(BaseEnvConfig.model_fields)
    assert set(ServerSettings.model_fields) >= set(APIServerConfig.model_fields)


def test_the_docs_match_the_settings():
    """`python -m tests.settings.test_settings` rewrites the tables."""
    assert DOCS.read_text().partition(MARKER)[2] == tables()


DOCS = ROOT / "docs" / "configuration.md"
MARKER = "<!-- The tables below are written by `python -m tests.settings.test_settings`. -->\n"


def tables():
    models = [*SECTIONS["env"].__bases__, *SECTIONS.values()]
    titles = [
        "`env`: scoring",
        "`env`: reward",
        "`env`: Atropos's keys",
        "`env`: problems and episodes",
        "`openai`",
        "`train`",
    ]
    lines = []
    for title, model in zip(titles, models, strict=True):
        lines += ["", f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for name, field in model.model_fields.items():
            if name in model.__annotations__:
                default = str(field.default).lower() if isinstance(field.default, bool) else field.default
                shown = "" if default is None or field.default_factory else f"`{default}`"
                lines.append(f"| `{name}` | {shown} | {field.description} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    DOCS.write_text(DOCS.read_text().partition(MARKER)[0] + MARKER + tables())
