"""What we read of FlashInfer's and SOL-ExecBench's JSON. Their tolerances are not read: the judge measures its own."""

import json
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from kernelbench_env.problems.files import NotAProblem

Model = TypeVar("Model", bound=BaseModel)

PREFIX = "definitions/"


class Described(BaseModel):
    description: str | None = None


class Constant(Described):
    type: Literal["const"]
    value: NonNegativeInt


class Variable(Described):
    type: Literal["var"]


class Derived(Described):
    type: Literal["expr"]
    expression: str


class Tensor(Described):
    shape: list[str | int] | None = Field(description="None for a Python number.")
    dtype: str


class Definition(Described):
    name: str
    axes: dict[str, Annotated[Constant | Variable | Derived, Field(discriminator="type")]]
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    reference: str
    constraints: list[str] | None = None
    custom_inputs_entrypoint: str | None = None


class Drawn(BaseModel):
    type: Literal["random", "custom"]


class Scalar(BaseModel):
    type: Literal["scalar"]
    value: bool | int | float


class Stored(BaseModel):
    type: Literal["safetensors"]
    path: str
    tensor_key: str


class Workload(BaseModel):
    axes: dict[str, NonNegativeInt]
    inputs: dict[str, Annotated[Drawn | Scalar | Stored, Field(discriminator="type")]] = {}


def plain_name(name: object) -> str:
    """Fit for an id, a selection and a file's name."""
    return re.sub(r"[^\w.-]", "_", str(name), flags=re.ASCII).lstrip(".")[:200] or "_"


def from_json(text: str, what: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise NotAProblem(f"{what} is not valid JSON ({error})") from None


def checked(record: object, model: type[Model], what: str) -> Model:
    try:
        return model.model_validate(record)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise NotAProblem(
            f"{what} is wrong at {where!r}: {first['msg']}" if where else f"{what} is not an object"
        ) from None
