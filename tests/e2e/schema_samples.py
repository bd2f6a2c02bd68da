"""Random schemas and values, over so few names and constants that their keywords collide."""

KEYS = ["a", "b", "ab", "é/"]
STRINGS = ["", "a", "b", "ab", "abab", "1", 'q"\\\n', "é😀"]
NUMBERS = [-10, -1.5, -1, 0, 0.25, 1, 2, 2.5, 3, 12, 100, 1e-05, 2**63 - 1]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b", "^(ab)*$", "^[0-9]+$", "^[^a]{0,2}$", "^(?!ab)"]


def random_value(rng, depth=2):
    kind = rng.randrange(6 if depth else 3)
    if kind < 3:
        return rng.choice([[None, True, False], NUMBERS, STRINGS][kind])
    if kind == 3:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: random_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(4))}


def random_schema(rng, depth=3, inside=False):
    """`inside` says that a property or an item lies between here and the root, so $ref may recurse."""

    def part():
        return random_schema(rng, depth - 1, True)

    def same():
        return random_schema(rng, depth - 1, inside)

    def some(make):
        return [make() for _ in range(rng.randint(1, 3))]

    def keys():
        return rng.sample(KEYS, rng.randint(1, 2))

    makers = {
        ("type",): lambda: rng.sample(TYPES, rng.randint(1, 2)),
        ("enum",): lambda: some(lambda: random_value(rng, 1)),
        ("const",): lambda: random_value(rng),
        ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"): lambda: rng.choice(NUMBERS),
        ("multipleOf",): lambda: rng.choice([0.25, 2, 3]),
        ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"): lambda: (
            rng.randrange(4)
        ),
        ("pattern",): lambda: rng.choice(PATTERNS),
        ("required",): keys,
        ("dependentRequired",): lambda: {key: keys() for key in keys()},
    }
    if depth:
        makers |= {
            ("properties",): lambda: {key: part() for key in keys()},
            ("patternProperties",): lambda: {rng.choice(PATTERNS): part()},
            ("additionalProperties", "items", "propertyNames"): part,
            ("prefixItems",): lambda: some(part),
            ("allOf", "anyOf"): lambda: some(same),
            ("oneOf",): lambda: some(same),
            ("not", "if"): same,
        }
    if inside and rng.random() < 0.2:
        return rng.choice([True, False, {"$ref": "#"}])
    schema = {
        rng.choice(names): make() for names, make in rng.sample(list(makers.items()), rng.randint(1, 3))
    }
    if "if" in schema:
        schema |= {"then": same(), "else": same()}
    return schema
