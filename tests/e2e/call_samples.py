"""Random tools' schemas, each with valid arguments."""

import datetime
import enum
import json
import uuid
from typing import Annotated, Any, Literal, Union

import jsonschema
import pydantic
from schema_samples import random_schema, random_value
from support import outside_data

# Each looks like something else in some syntax.
STRINGS = [
    *("", " ", "\n", "tin", " two words ", "a\n\nb\n", "é🙂", "\t\x00\x1f\x7f", 'say "hi" \\', '"quoted"'),
    *("90210", "-7", "007", "1.10", "2.5", "4e12", "12 ", "1,2", "None", "null", "True", "false", "Nonesuch"),
    *("[", "[1]", "[x](y)", '["a", "b"]', "{}", '{"a": 1}', '{"a": ', "{a:1}", "}", "a:b,c:d"),
    *("true", "False", "-0", "[1,2]", "[ ]", '{"a":1}', '["\\u00e9"]', "[1.10]", '{"a": 1, "a": 2}'),
    *("</parameter>", "<parameter=a>\n", "</function>", "<|", "<b>x</b>"),
]
KEYS = [
    "a",
    "b",
    "zip",
    "HOME",
    "two words",
    "é",
    "x-y.z/w",
    "dc:title",
    "12:30",
    "1",
    "",
    "p>q",
    "m[0]",
    "c,d",
]
INTEGERS = [0, 1, -3, 42, 90210, 2**63, 12345678901234567891, 1 - 2**256]
FLOATS = [0.0, 1.0, -2.5, 0.1, 1e-05, 1e16, 6.02e23, 1e-300]


class Colour(enum.Enum):
    RED = "red"
    TWO = "2"


class Tree(pydantic.BaseModel):
    label: str
    children: list["Tree"] = []


def one_of(annotation, values):
    return annotation, lambda rng: rng.choice(values)


def anything(rng, depth=2):
    kind = rng.randrange(7 if depth else 5)
    if kind < 5:
        return rng.choice([STRINGS, STRINGS, INTEGERS, FLOATS, [None, True, False]][kind])
    values = [anything(rng, depth - 1) for _ in range(rng.randrange(3))]
    return values if kind == 5 else {rng.choice(KEYS): value for value in values}


def tree(rng):
    return {"label": rng.choice(STRINGS), "children": [tree(rng) for _ in range(rng.choice([0, 0, 2]))]}


# A shape is a type annotation and a function that draws its values.
LEAVES = [
    *[one_of(str, STRINGS)] * 4,
    one_of(int, INTEGERS),
    one_of(float, FLOATS + INTEGERS),
    one_of(bool, [True, False]),
    one_of(Colour, ["red", "2"]),
    one_of(Literal["a b", "7", 8, True], ["a b", "7", 8, True]),
    one_of(datetime.date, ["2024-02-29"]),
    one_of(uuid.UUID, ["12345678-1234-4234-9234-123456789abc"]),
    one_of(Annotated[int, pydantic.Field(ge=10, lt=100)], [10, 42, 99]),
    one_of(Annotated[float, pydantic.Field(ge=1e-05, le=0.5)], [1e-05, 5e-05, 0.1 + 0.2]),
    one_of(Annotated[float, pydantic.Field(gt=0)], [1e-300, 1e-05, 3, 6.02e23]),
    one_of(Annotated[float, pydantic.Field(multiple_of=1e-06)], [1e-06, 2.5e-05, 0.5, 1e16]),
    one_of(Annotated[str, pydantic.Field(pattern=r"^\d+$", max_length=5)], ["5", "90210", "007"]),
    (Any, anything),
    (Tree, tree),
]


def model(rng, depth, **fixed):
    shapes = {key: shape(rng, depth) for key in rng.sample(KEYS[:-4], rng.randrange(5))} | fixed
    optional = {key for key in shapes if key not in fixed and rng.random() < 0.4}
    fields = {
        f"field{index}": (annotation, pydantic.Field(None if key in optional else ..., alias=key))
        for index, (key, (annotation, _)) in enumerate(shapes.items())
    }
    extra = rng.choice(["ignore", "allow", "forbid"])

    def draw(rng):
        members = [
            (key, made[1](rng)) for key, made in shapes.items() if key not in optional or rng.random() < 0.6
        ]
        if extra != "forbid":
            members += [
                (key, anything(rng)) for key in rng.sample(KEYS, rng.randrange(2)) if key not in shapes
            ]
        return dict(rng.sample(members, len(members)))

    name = f"Model{rng.getrandbits(32)}"
    return pydantic.create_model(name, __config__=pydantic.ConfigDict(extra=extra), **fields), draw


def union(shapes):
    return Union[tuple(annotation for annotation, _ in shapes)], lambda rng: rng.choice(shapes)[1](rng)  # noqa: UP007


def tagged_union(rng, depth):
    """Only `kind` says whether `id` is a string, and it may come later."""
    ids = {"name": one_of(str, STRINGS), "number": one_of(int, INTEGERS)}
    return union(
        [model(rng, depth, kind=one_of(Literal[kind], [kind]), id=made) for kind, made in ids.items()]
    )


def shape(rng, depth):
    kind = rng.randrange(14) if depth else 13
    if kind > 7:
        return rng.choice(LEAVES)
    if kind < 2:
        return (model, tagged_union)[kind](rng, depth - 1)
    first, second = shape(rng, depth - 1), shape(rng, depth - 1)
    item, draw = first

    def some(rng):
        return [draw(rng) for _ in range(rng.randrange(4))]

    return [
        union([first, one_of(None, [None])]),
        union([first, second]),
        (list[item], some),
        (Annotated[list[item], pydantic.Field(max_length=3)], some),
        (tuple[item, second[0]], lambda rng: [draw(rng), second[1](rng)]),
        (dict[str, item], lambda rng: {rng.choice(KEYS): value for value in some(rng)}),
    ][kind - 2]


def pydantic_calls(rng, count):
    for _ in range(count):
        roots = [lambda: model(rng, 2)] * 4 + [lambda: tagged_union(rng, 1), lambda: (Tree, tree)]
        annotation, draw = rng.choice(roots)()
        yield pydantic.TypeAdapter(annotation).json_schema(), draw(rng)


def real_calls(rng, count):
    """A schema of something other than objects becomes that of a tool's one parameter."""
    lines = outside_data("schemas", "maskbench-sample.jsonl").read_text().split("\n")[:-1]
    for case in map(json.loads, rng.sample(lines, min(count, len(lines)))):
        for value in [test["data"] for test in case["tests"] if test["valid"]][:2]:
            if isinstance(value, dict):
                yield case["schema"], value
            elif "$ref" not in json.dumps(case["schema"]):
                yield {"properties": {"value": case["schema"]}}, {"value": value}


def colliding_calls(rng, count):
    """Schemas with every keyword in every place."""
    for _ in range(count):
        schema, values = random_schema(rng), [random_value(rng) for _ in range(12)]
        validator = jsonschema.Draft202012Validator(schema)
        yield from [(schema, v) for v in values if v and isinstance(v, dict) and validator.is_valid(v)][:1]
