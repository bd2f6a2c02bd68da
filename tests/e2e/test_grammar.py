"""Constrained decoding against real schemas, `jsonschema` and Python's `re`; and `ingot grammar`."""

import datetime
import ipaddress
import itertools
import json
import math
import os
import random
import re
import uuid
from fractions import Fraction

import jsonschema
import pytest
from schema_samples import random_schema, random_value
from support import GPT2, hub_folder, ingot, outside_data, tool

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer", "minimum": 0}},
    "required": ["name"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    path = tmp_path_factory.mktemp("grammar") / "gpt2.gguf"
    tool("tokenizer_driver", hub_folder(GPT2), path, input="[]")
    return path


@pytest.fixture(scope="module")
def real_schemas():
    lines = outside_data("schemas", "maskbench-sample.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines]


def drive(cases, *vocabulary):
    output = tool("grammar_driver", *vocabulary, input="".join(json.dumps(case) + "\n" for case in cases))
    return [json.loads(line) for line in output.stdout.split("\n")[:-1]]


def validator(schema):
    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)(schema)


def test_real_schemas_pass_whole_and_nothing_invalid_is_accepted(real_schemas):
    cases = [
        {
            "schema": row["schema"],
            "texts": [json.dumps(test["data"], ensure_ascii=False) for test in row["tests"]],
        }
        for row in real_schemas
    ]
    passed = 0
    for row, result in zip(real_schemas, drive(cases), strict=True):
        wanted = [test["valid"] for test in row["tests"]]
        assert all(
            valid or not accepted for valid, accepted in zip(wanted, result.get("accepted", []), strict=False)
        )
        passed += result.get("accepted") == wanted
    print(f"{passed} of {len(cases)} schemas pass whole")
    assert passed >= 0.98 * len(cases)


def test_every_real_schema_that_is_refused_for_a_keyword_compiles_leniently(real_schemas):
    results = drive({"schema": row["schema"], "lenient": True} for row in real_schemas)
    assert all("unsatisfiable" in result["error"] for result in results if "error" in result)
    assert any("uniqueItems at #/" in result.get("dropped", "") for result in results)


def test_integers_past_64_bits_are_exact_in_schemas():
    rng = random.Random(1)
    edges = [2**63, 2**64 - 1, 2**64, 10**20, 10**20 - 1, 2**128, *(rng.getrandbits(140) for _ in range(4))]
    cases = []
    for n in (sign * edge for edge in edges for sign in (1, -1)):
        keywords = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "const")
        schemas = [{keyword: n} for keyword in keywords]
        schemas += [
            {"enum": [n - 1, n + 1]},
            {"not": {"const": n}},
            {"minimum": n - 1, "exclusiveMaximum": n + 1},
        ]
        texts = [str(n + step) for step in range(-2, 3)]
        cases += [{"schema": {"type": "integer", **schema}, "texts": texts} for schema in schemas]
    for case, result in zip(cases, drive(cases), strict=True):
        assert result["accepted"] == [validator(case["schema"]).is_valid(int(t)) for t in case["texts"]], case


def key_hints(schema):
    lists = re.findall(r'"required": (\[[^]\\]*\])', json.dumps(schema))
    return sorted({json.dumps(name) + ":" for names in lists for name in json.loads(names)})


def test_walks_through_real_schemas_validate(real_schemas, vocabulary):
    # jsonschema divides floats for multipleOf, and its \w, \d and \s are Unicode's, not ECMAScript's.
    differs = re.compile(r'"multipleOf": 0\.|\\\\[WDS]|\[\^[^]]*\\\\[wds]')
    schemas = [row["schema"] for row in real_schemas[::6] if not differs.search(json.dumps(row["schema"]))]
    cases = [{"schema": schema, "walks": 3, "hints": key_hints(schema)} for schema in schemas]
    finished = 0
    for schema, result in zip(schemas, drive(cases, vocabulary), strict=True):
        for text in result.get("walks", []):
            validator(schema).validate(json.loads(text))
            finished += 1
    assert finished > 2.5 * len(schemas)


@pytest.mark.parametrize("in_order", [False, True])
def test_random_schemas_allow_only_valid_values_and_nearly_all_of_them(vocabulary, in_order):
    rng = random.Random(in_order)
    cases = [
        {
            "schema": random_schema(rng),
            "texts": [json.dumps(random_value(rng), ensure_ascii=i % 2) for i in range(16)],
            "walks": 6,
            "in_order": in_order,
        }
        for _ in range(500)
    ]
    valid = accepted = 0
    for case, result in zip(cases, drive(cases, vocabulary), strict=True):
        if "error" in result:
            assert re.search("unsatisfiable|minProperties|recursive|too many cases", result["error"]), case[
                "schema"
            ]
            continue
        is_valid = validator(case["schema"]).is_valid
        allowed = list(itertools.compress(case["texts"], result["accepted"]))
        for text in allowed + result["walks"]:
            assert is_valid(json.loads(text)), (case["schema"], text)
        valid += sum(is_valid(json.loads(text)) for text in case["texts"])
        accepted += len(allowed)
    assert accepted > (0.85 if in_order else 0.95) * valid > 2000


def test_a_lenient_schema_allows_every_valid_value():
    rng = random.Random(int(os.environ.get("INGOT_TEST_SEED", 0)))
    schemas = [random_schema(rng) for _ in range(200 * int(os.environ.get("INGOT_TEST_ROUNDS", 1)))]
    schemas.append({"propertyNames": False, "not": {"required": ["a"], "maxItems": 1}})
    values = [{}, *(random_value(rng) for _ in range(40))]
    valid = [list(filter(validator(schema).is_valid, values)) for schema in schemas]
    cases = [
        {"schema": schema, "lenient": True, "texts": [json.dumps(value) for value in listed]}
        for schema, listed in zip(schemas, valid, strict=True)
        if listed
    ]
    for case, result in zip(cases, drive(cases), strict=True):
        assert [t for t, ok in zip(case["texts"], result["accepted"], strict=True) if not ok] == [], case[
            "schema"
        ]


def test_numeric_limits_are_exact():
    limits = [-100, -99.5, -1, -0.001, 0, 0.1, 0.25, 1, 9, 10, 10.01, 999, 2**53 + 1, 2**63 - 1]
    texts = sorted({str(limit + change) for limit in limits for change in (-1, -0.01, 0, 0.01, 1)} - {"0.0"})
    texts = [text for text in texts if "e" not in text and len(text.split(".")[0]) < 16 or text.isdigit()]
    near = [
        "0.99999999999999999999",
        "1.00000000000000000001",
        "1e1",
        "1E-3",
        "9.99e2",
        "-1e2",
        "-0",
        "1e400",
    ]
    keywords = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    schemas = [{"type": "number", keyword: limit} for keyword in keywords for limit in limits]
    for schema, result in zip(
        schemas, drive({"schema": s, "texts": texts + near} for s in schemas), strict=True
    ):
        valid = [validator(schema).is_valid(json.loads(text)) for text in texts + near]
        assert result["accepted"][: len(texts)] == valid[: len(texts)], schema
        assert all(ok or not accepted for ok, accepted in zip(valid, result["accepted"], strict=True)), schema


def test_floats_as_python_prints_them_are_allowed_exactly_within_their_limits():
    rng = random.Random(0)
    sizes = [0.0, 0.1 + 0.2, 0.5, 1.0, 1e-05, 2.5e-05, 1e-10, 1e-300, 5e-324, 1e16, 1.25e22, 1e100]
    sizes += [math.nextafter(size, way) for size in sizes[1:] for way in (0, math.inf)]
    values = [sign * size for size in sizes for sign in (1, -1) if size or sign > 0]
    values = [value for value in values if abs(value) < 1e15 or "e" in repr(value)]
    schemas = []
    for _ in range(60):
        low, high = sorted(rng.sample(values, 2))
        lower, upper = (
            rng.choice(["minimum", "exclusiveMinimum"]),
            rng.choice(["maximum", "exclusiveMaximum"]),
        )
        schemas += [{"type": "number", lower: low, upper: high}] * (math.nextafter(low, high) != high)
    results = drive({"schema": schema, "texts": [repr(value) for value in values]} for schema in schemas)
    for schema, result in zip(schemas, results, strict=True):
        check = validator(schema).is_valid
        assert [v for v, ok in zip(values, result["accepted"], strict=True) if ok != check(v)] == [], schema


def test_multiples_may_have_an_exponent():
    steps = [1e-08, 2.5e-06, 3e-07, 0.01, 0.5, 1, 3, 16, 1000, 1024, 9999]
    mantissas = ["1", "-2", "3", "1.5", "2.5", "7.5", "1.25", "-9.99", "5.12"]
    texts = [f"{m}e{e:+03}" for m in mantissas for e in (-12, -9, -8, -7, -6, -5, -1, 0, 2, 4, 16, 20)]
    huge = ["3e+30", "1.5e+99"]
    results = drive({"schema": {"type": "number", "multipleOf": s}, "texts": texts + huge} for s in steps)
    for step, result in zip(steps, results, strict=True):
        wanted = [Fraction(text) % Fraction(str(step)) == 0 for text in texts]
        # The nearest double is some other integer, which must be a multiple too.
        assert result["accepted"] == wanted + [1 % Fraction(str(step)) == 0] * len(huge), step


def test_regexes_agree_with_python():
    patterns = [
        "a*b?", "(a|bc)+", "a{2}", "(ab?){1,2}c{2,}", "[^a].", r"[a-b\d]\W?", "(a*)*c", "(|a)b", "^a|b$",
        "a^b|c", "(?=.*1)(?!a).{2,3}", "é[à-ÿ]?", r"(?:\x61|\u0062)+?", "a{1,b", r"[-a]\-?", "(?P<n>a)c",
    ]  # fmt: skip
    texts = ["".join(letters) for size in range(5) for letters in itertools.product("abc1é-", repeat=size)]
    whole = drive({"regex": pattern, "texts": texts + ["a{1,b"]} for pattern in patterns)
    for pattern, result in zip(patterns, whole, strict=True):
        assert result["accepted"] == [
            bool(re.fullmatch(pattern, text, re.A)) for text in texts + ["a{1,b"]
        ], pattern
    patterns = [pattern.replace("(?=", "^(?=") for pattern in patterns]
    anywhere = drive({"schema": {"pattern": p}, "texts": list(map(json.dumps, texts))} for p in patterns)
    for pattern, result in zip(patterns, anywhere, strict=True):
        assert result["accepted"] == [bool(re.search(pattern, text, re.A)) for text in texts], pattern


@pytest.mark.parametrize(
    "name, parse, good, bad",
    [
        ("date", datetime.date.fromisoformat, "2000-02-29", "1900-02-29"),
        (
            "date-time",
            lambda t: datetime.datetime.fromisoformat(t.upper()),
            "2024-04-30T23:59:59Z",
            "2024-04-31",
        ),
        ("ipv4", ipaddress.IPv4Address, "192.0.2.255", "192.0.2.256"),
        ("ipv6", ipaddress.IPv6Address, "2001:db8::192.0.2.1", "1::2::3"),
        ("uuid", uuid.UUID, str(uuid.UUID(int=2**100)), "123"),
        (
            "uri",
            re.compile(r"[a-zA-Z][\w+.-]*:[!-~]*").fullmatch,
            "https://example.com:1/a%20b?c#d",
            "no scheme",
        ),
        ("email", re.compile(r"[!-~]+@[\w.-]+").fullmatch, "a.b+c@example.com", "a..b@example.com"),
    ],
)
def test_formats(vocabulary, name, parse, good, bad):
    case = {"schema": {"type": "string", "format": name}, "texts": [f'"{good}"', f'"{bad}"'], "walks": 30}
    [result] = drive([case], vocabulary)
    assert result["accepted"] == [True, False]
    assert len(result["walks"]) > 20 and all(parse(json.loads(text)) for text in result["walks"])


def check(*args, text, status):
    return ingot("grammar", *args, input=text, status=status)


def test_command_checks_a_text_against_a_schema(tmp_path):
    schema = tmp_path / "person.json"
    schema.write_text(json.dumps(PERSON, indent=2), encoding="utf-16")
    reordered = json.dumps({"age": 3, "name": "Zoë"}, indent=4) + "\n"
    assert check("--schema", schema, text=reordered, status=0).stdout == "accepted\n"
    check("--schema", schema, "--in-order", text=reordered, status=1)
    assert (
        "line 2, column 9" in check("--schema", schema, text='{"name": "é",\n "age": "3"}', status=1).stdout
    )
    assert "ends too soon" in check("--schema", schema, text='{"name": "x"\n', status=1).stdout
    result = check("-j", json.dumps(PERSON), "--json", text="{}", status=1)
    assert json.loads(result.stdout) == {"accepted": False, "line": 1, "column": 2, "unfinished": False}
    check("--json-object", text='{"a": [1, {}]}', status=0)
    check("--json-object", text="[]", status=1)


def test_command_takes_grammars_and_regexes(tmp_path):
    rules = tmp_path / "list.gbnf"
    rules.write_bytes(b'\xef\xbb\xbfroot ::= item+ # a list\r\nitem ::= "- " [a-z]+ "\\n"\r\n')
    check("--gbnf", rules, text="- a\n- bc\n", status=0)
    check("--gbnf", rules, text="- a\n- B\n", status=1)
    check("--grammar", 'root ::= "yes" | "no"', text="no\n", status=0)
    check("--regex", r"\p{Lu}\d+", text="É12", status=0)
    check("--regex", r"\p{Lu}\d+", text="é12", status=1)


def test_command_refuses_with_status_2(tmp_path):
    odd = json.dumps({"properties": {"tags": {"uniqueItems": True, "maxItems": 2}}})
    assert "uniqueItems at #/properties/tags" in check("-j", odd, text="{}", status=2).stderr
    assert (
        "not enforced: uniqueItems" in check("-j", odd, "--lenient", text='{"tags": [1, 1]}', status=0).stderr
    )
    check("-j", odd, "--lenient", text='{"tags": [1, 2, 3]}', status=1)
    assert "missing.json" in check("--schema", tmp_path / "missing.json", text="{}", status=2).stderr
    assert "give one of" in check(text="{}", status=2).stderr
    assert "standard input" in check("--schema", "-", text="{}", status=2).stderr
