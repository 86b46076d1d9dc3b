"""Prepare a JSON schema for `llguidance`, which must allow only what is valid under it."""

from collections.abc import Iterator
from typing import Any

from erniekit.utils.text import excerpt, misspelling_of

#: The keywords whose value is a schema or a list of them, and those with schemas by name.
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
#: An unknown keyword restricts nothing, so a misspelling of these would go unnoticed.
_RESTRICTING = (
    *("properties", "additionalProperties", "required", "minProperties", "maxProperties"),
    *("minLength", "maxLength", "minItems", "maxItems"),
)
#: OpenAPI's and pydantic's formats that every text has.
_ANY_TEXT = ("password", "binary", "path")
#: `llguidance` allows the year 0000, and February 29 in every year.
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_REAL_DATE = rf"^({_LEAP_YEAR}-02-29|{_YEAR}-(02-([01]\d|2[0-8])|(0[13-9]|1[0-2])-\d\d))"
#: A format -> the one that `llguidance` knows, and a pattern for what that leaves open.
_FORMATS = {
    "date": ("date", _REAL_DATE),
    "date-time": ("date-time", _REAL_DATE),
    **{f"uuid{n}": ("uuid", rf"^.{{14}}{n}.{{4}}[89abAB]") for n in (1, 3, 4, 5, 6, 7, 8)},
}
#: `llguidance` keeps bounds as floats, which hold the integers up to here.
_LARGEST_BOUND = 2**53 - 1


def enforceable(schema: Any) -> Any:
    """Return a copy that is narrowed where `llguidance` would refuse it, or allow too much.

    Raises ValueError for a misspelt keyword.
    """
    if isinstance(schema, list):
        return [enforceable(part) for part in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _HOLD_SCHEMAS:
            copy[key] = enforceable(value)
        elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: enforceable(part) for name, part in value.items()}
        elif key not in _RESTRICTING and (hint := misspelling_of(key, _RESTRICTING)):
            raise ValueError(f"{excerpt(key)} is no keyword of JSON Schema.{hint}")
    if schema.get("type") == "integer":
        if isinstance(schema.get("minimum"), int | float):
            copy["minimum"] = max(schema["minimum"], -_LARGEST_BOUND)
        if isinstance(schema.get("maximum"), int | float):
            copy["maximum"] = min(schema["maximum"], _LARGEST_BOUND)
    name = schema.get("format")
    if name in _ANY_TEXT:
        del copy["format"]
    elif isinstance(name, str) and name in _FORMATS and isinstance(copy.get("allOf", []), list):
        copy["format"], pattern = _FORMATS[name]
        copy["allOf"] = [*copy.get("allOf", []), {"pattern": pattern}]
    return copy


def find_quoted(schema: Any, problem: str) -> str | None:
    """Return the path of the first part with a keyword or a format that `problem` names."""
    for path, part in _parts(schema, "#"):
        has_keyword = any(f'"{key}"' in problem for key in part)
        if has_keyword or f"format: {part.get('format')}" in problem:
            return path
    return None


def _parts(schema: Any, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(schema, list):
        for number, part in enumerate(schema):
            yield from _parts(part, f"{path}/{number}")
    elif isinstance(schema, dict):
        yield path, schema
        for key, value in schema.items():
            if key in _HOLD_SCHEMAS:
                yield from _parts(value, f"{path}/{key}")
            elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                for name, part in value.items():
                    yield from _parts(part, f"{path}/{key}/{name}")
