"""What the models of a request's body share: strict types, and errors that name the field and what it needs."""

import json
import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, WrapValidator, model_validator
from pydantic_core import PydanticCustomError

from kvplug_serve.protocol import ApiError, Json

MAX_DEPTH = 128
CHOICE_TAG = "|"  # starts the tags of a union, which pydantic puts in an error's path


class Fields(BaseModel):
    """A JSON object. Null counts as absent, and an unknown field is refused."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    ignored: ClassVar[set[str]] = set()  # these do not affect the completion
    neutral: ClassVar[dict[str, list[object]]] = {}  # these are not supported, except with values that have no effect
    synonyms: ClassVar[dict[str, str]] = {}

    @classmethod
    def from_json(cls, data: bytes) -> Self:
        """Read a request's body, or raise an `ApiError` that names its first fault."""
        try:
            given = json.loads(data)
        except RecursionError:
            raise ApiError(400, "The body is not JSON: it is nested too deeply.") from None
        except ValueError as error:
            raise ApiError(400, f"The body is not JSON: {error}") from None
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error.errors()[0]) from None

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: object) -> Json:
        if not isinstance(given, dict):
            raise wrong("an object")
        fields = {field.alias or name for name, field in cls.model_fields.items()}
        known = {}
        for name, value in given.items():
            if value is None or name in cls.ignored or value in cls.neutral.get(name, []):
                continue
            if cls.synonyms.get(name, name) not in fields:
                raise PydanticCustomError("unsupported", "unsupported", {"field": name[:100]})
            known[cls.synonyms.get(name) or name] = value
        return known


def wrong(needed: str) -> PydanticCustomError:
    return PydanticCustomError("must_be", "Input should be {needed}", {"needed": needed})


def must_be(needed: str) -> WrapValidator:
    """Report every failure of a field as one error, which says all that the field needs."""

    def validate(value: object, handler: Any) -> object:
        try:
            return handler(value)
        except ValidationError:
            raise wrong(needed) from None

    return WrapValidator(validate)


def shallow(value: Json) -> Json:
    """Refuse JSON that is too deep for the recursive code that renders and copies it."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [child for items in children for child in items if isinstance(child, dict | list)]):
            return value
    raise wrong(f"nested at most {MAX_DEPTH} deep")


JsonObject = Annotated[Json, must_be("an object"), AfterValidator(shallow)]
Flag = Annotated[bool, must_be("true or false")]


def check_unicode(name: str, value: object) -> None:
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise ApiError(400, f"{name} has half of a surrogate pair.", name) from None
    except RecursionError:
        raise ApiError(400, f"{name} is nested too deeply.", name) from None


def _refusal(error: Mapping[str, Any]) -> ApiError:
    """Word one of pydantic's errors for the client."""
    path = [part for part in error["loc"] if not str(part).startswith(CHOICE_TAG)]
    if error["type"] == "unsupported":
        path.append(error["ctx"]["field"])
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:] or None
    subject = name or "The body"
    if error["type"] == "unsupported":
        return ApiError(400, f"{subject} is not supported. Leave it out.", name, "unsupported_parameter")
    if error["type"] == "missing":
        return ApiError(400, f"{subject} is missing.", name)
    needed = error["msg"].partition(" should ")[2] or f"be valid: {error['msg']}"
    return ApiError(400, f"{subject} is {reprlib.repr(error['input'])}, but must {needed}.", name)
