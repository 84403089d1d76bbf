"""The `openai:` keys: one inference server."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

from kernelbench_env.config import ANY_CASE
from kernelbench_env.settings.urls import api_root, checked_url

DEFAULT_MODEL = "Qwen/Qwen3-4B"
DEFAULT_URL = "http://localhost:9001/v1"

_NO_EFFECT = "Accepted so that Atropos configs load; has no effect."


class ServerSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    base_url: str | None = Field(None, description=f"The server, with or without `/v1`. By default `{DEFAULT_URL}`.")
    model_name: str | None = Field(
        None, description=f"By default the server's model if it lists just one, and else `{DEFAULT_MODEL}`."
    )
    api_key: SecretStr | None = Field(
        None, exclude=True, description="By default `$OPENAI_API_KEY`. Never printed or stored."
    )
    api: Annotated[Literal["auto", "completions", "generate", "chat"], ANY_CASE] = Field(
        "auto", description="`completions`, `generate`, `chat`, or `auto`: the first of them that works."
    )
    timeout: float = Field(1200.0, gt=0, description="Seconds to wait for one request before sending it again.")
    num_max_requests_at_once: int = Field(512, ge=1, description="Requests in flight.")
    max_n_completions: int = Field(8, ge=1, description="The most completions asked for in one request.")
    n_kwarg_is_ignored: bool = Field(False, description="Ask for one completion per request.")
    follow_adapters: bool = Field(
        True, description="`serve` samples the LoRA adapter that the trainer loaded last, in place of `model_name`."
    )
    tokenizer_name: str | None = Field(None, description="Used when `env.tokenizer_name` is not set.")
    server_type: Annotated[Literal["openai", "vllm", "sglang"], ANY_CASE] = Field("openai", description=_NO_EFFECT)
    health_check: bool = Field(True, description=_NO_EFFECT)
    num_requests_for_eval: int = Field(64, description=_NO_EFFECT)
    rolling_buffer_length: int = Field(1000, description=_NO_EFFECT)

    @classmethod
    def of(cls, server: BaseModel) -> "ServerSettings":
        """From these settings, or from Atropos's APIServerConfig."""
        return server if isinstance(server, cls) else cls(**server.model_dump(exclude_unset=True))

    @field_validator("base_url", "model_name", "api_key", "tokenizer_name", mode="before")
    @classmethod
    def _unset(cls, value: Any) -> Any:
        """Atropos configs spell "not set" as an empty string or `none`."""
        if isinstance(value, int | str):
            return None if (text := str(value).strip()) in ("", "none") else text
        return value

    @field_validator("base_url")
    @classmethod
    def _url(cls, url: str | None) -> str | None:
        return url and api_root(checked_url(url))

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        if key and not (key.get_secret_value().isascii() and key.get_secret_value().isprintable()):
            raise ValueError("expected printable ASCII")
        return key
