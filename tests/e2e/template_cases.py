"""What the template tests render: conversations for real templates, and snippets of the language."""

# ruff: noqa: E501  (a case is one line)

SYSTEM = {"role": "system", "content": "Be brief. Ünïcode <&> 'quotes' stay.\n"}
USER = {"role": "user", "content": "  What's the weather in Zürich? 🌦\u00a0\n"}
ANSWER = {"role": "assistant", "content": "\nIt is sunny.  "}
AGAIN = {"role": "user", "content": 'And "tomorrow"?'}

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": 'The weather in a "city".\nIn °C.',
            "parameters": {
                "type": "object",
                "properties": {
                    "city": {"type": "string", "description": "Where"},
                    "unit": {"type": "string", "description": "Unit", "enum": ["C", "F"], "default": "C"},
                    "days": {"type": "array", "description": "Days", "items": {"type": "integer"}},
                    "margin": {"type": "number", "description": "Error", "minimum": 0.1, "nullable": True},
                    "options": {
                        "type": "object",
                        "description": "More",
                        "properties": {"wind": {"type": "boolean", "description": "With wind"}},
                        "required": ["wind"],
                        "additionalProperties": False,
                    },
                },
                "required": ["city"],
            },
        },
    },
    {
        "type": "function",
        "function": {
            "name": "now",
            "description": "The time",
            "parameters": {"type": "object", "properties": {}},
        },
    },
]
UNION = {"oneOf": [{"type": "string"}, {"type": "null"}], "type": ["string", "null"]}
SPARSE_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": UNION}}}}]
ARGUMENTS = {"city": "Zürich", "days": [1, 2], "margin": 1e-7, "options": {"wind": True, "note": None}}


def call(*calls, **fields):
    tool_calls = [
        {"id": f"call0000{i}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for i, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls, **fields}


def result(i, content):
    return {"role": "tool", "tool_call_id": f"call0000{i}", "name": "get_weather", "content": content}


def parts(role, *texts):
    return {"role": role, "content": [{"type": "text", "text": text} for text in texts]}


WEATHER = ("get_weather", ARGUMENTS)
CONVERSATIONS = {
    "one turn": [USER],
    "three turns": [USER, ANSWER, AGAIN],
    "ends in an answer": [USER, ANSWER],
    "two users": [USER, AGAIN],
    "call and result": [USER, call(WEATHER), result(0, '{"temp": 21.5}'), ANSWER, AGAIN],
    "two calls": [USER, call(WEATHER, ("now", {}), content="Wait."), result(0, "warm"), result(1, "noon")],
    "null content": [USER, call(WEATHER, content=None), result(0, "warm")],
    "arguments as text": [USER, call(("get_weather", '{"city": "Bern"}')), result(0, "warm")],
    "reasoning": [
        USER,
        {**ANSWER, "reasoning_content": "\nHm.\n"},
        AGAIN,
        call(WEATHER, thinking="Look it up."),
    ],
    "inline reasoning": [USER, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nSunny."}, AGAIN],
    "content parts": [parts("user", "One. ", "Two."), parts("assistant", "Three."), AGAIN],
    "image": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}],
    "unknown role": [USER, {"role": "critic", "content": "No."}],
}


def requests():
    """Pairs of a name and the arguments of apply_chat_template()."""
    for name, messages in CONVERSATIONS.items():
        for system in [], [SYSTEM]:
            for tools in None, TOOLS:
                label = f"{name}, {len(system)} system, {len(tools or [])} tools"
                yield label, {"messages": system + messages, "tools": tools, "add_generation_prompt": True}
    chat = {"messages": [SYSTEM, USER, ANSWER], "add_generation_prompt": False}
    yield "no generation prompt", chat
    yield "continued", {**chat, "continue_final_message": True}
    yield (
        "continued parts",
        {**chat, "messages": [USER, parts("assistant", "It ", "is")], "continue_final_message": True},
    )
    chat = {"messages": [USER], "add_generation_prompt": True}
    yield "no tools", {**chat, "tools": []}
    yield "sparse tools", {**chat, "tools": SPARSE_TOOLS}
    yield "thinking", {**chat, "enable_thinking": True, "thinking": True, "reasoning_effort": "high"}
    yield "not thinking", {**chat, "enable_thinking": False}
    yield "documents", {**chat, "documents": [{"doc_id": 1, "title": "T", "text": "Body"}]}
    yield "built-in tools", {**chat, "tools": TOOLS, "builtin_tools": ["browser", "python"]}


VARIABLES = {
    "s": "  Héllo wörld, ΟΔΟΣ ﬁne straße İ 🌦\u2003\n",
    "odd": "a'b\"c\\\t\x00\x7f\x85\u200b\U000e0001é",
    "xs": [3, 1, 2],
    "d": {"b": 1, "A": [None, True, 0.1], "items": "key", "update": "key", "e": {}},
    "people": [{"n": "bo", "age": 30, "pet": {"k": "cat"}}, {"n": "Al", "age": 30}, {"n": "cy", "age": 7}],
    "tree": [{"v": 1, "kids": [{"v": 2, "kids": [{"v": 3}]}]}, {"v": 4}],
    "nothing": None,
}

# One a line. Each is printed in a list, so that its type shows.
EXPRESSIONS = r"""
1 + 2 * 3 - 4, 2 ** 3 ** 2, -2 ** 2, 2 ** -1, 7 / 2, 6 / 3, 1 ~ 2 * 3, true + true, +3, - - 1
7 // 2, -7 // 2, 7 // -2, -7 % 3, 7 % -3, 7 % -1, 7.5 // 2, -7.5 % 2, 1 // 0.1, -0.0
0x1F, 0o17, 0b11, 1_000, 1.5e3, 1e-5, 1e16, 0.1 + 0.2, 1E+2, 123456789012345678
'a' "b" 'c', '\n\t\x41\u00e9\U0001F326\101\q\'', "}}", '{% x %}'
1 < 2 < 3, 1 < 2 > 3, 1 == 1.0, true == 1, 'a' < 'B', [1, 2] < [1, 3], [1] <= [1], (1,) == [1], 1.5 >= 2
{'a': 1, 'b': 2} == {'b': 2, 'a': 1}, none == none, missing == absent, missing == none, '' != 0
0 or 'x', 1 and [], not 1 == 2, not missing, nothing or missing, 1 if 0, 1 if 0 else 2 if 0 else 3
'l' in s, 4 not in xs, 'b' in d, 1 in missing, '' in '', none in [none], 1 in d.values()
[1] + [2], (1,) + (2,), [0] * 3, 2 * 'ab', 'a' * -1, (), (1,), {'a': {'b': 1}}, {1: 2, 1: 3, (1, 2): 4}
xs[0], xs[-1], xs[3], xs[-4], xs.1, [[1, 2]].0.1, s[3], s[-3], s[99], xs['a'], nothing.x, nothing[0], d[xs]
xs[1:], xs[:-1], xs[::-1], xs[5:], xs[-9:2], xs[2:0:-1], xs[::2], xs[2:1], s[2:7], s[::-3], s[-4:], (1, 2)[1:]
d.b, d['items'], d.items is callable, d.update, d['update'], d.c, xs.append, s.nope, d['keys']() | list
d.get('b'), d.get('c'), d.get('c', 2), d.keys(), d.values(), d.items(), d.copy(), d.items() | length
odd, "it's", 'say "x"', s, missing, nothing, namespace(a=1)
s.strip(), s.lstrip(), s.rstrip(), s.strip(' H\n'), 'éaé'.strip('é'), s | trim, 'xax' | trim('x'), nothing | trim
s.split(), s.split(None, 1), s.rsplit(None, 2), 'a,b,,'.split(','), 'a,b,c'.rsplit(',', 1), ''.split(), ''.split(',')
'a,b,c'.split(',', maxsplit=1), 'a\r\nb\n\nc\u2028'.splitlines(), 'a\nb'.splitlines(true), '-'.join('abc')
'a=b=c'.partition('='), 'a=b=c'.rpartition('='), 'a'.partition('='), 'a'.rpartition('=')
s.upper(), s.lower(), s.title(), s | title, 'ßa ǆ'.capitalize(), "it's a-b (c)" | title, "it's".title(), 1 | upper
s.startswith('  H'), s.endswith(('x', '\n')), s.startswith('é', 3), 'ab'.removeprefix('a'), 'ab'.removesuffix('a')
s.find('w'), s.rfind('l'), s.find('l', 6), s.find('zz'), s.index('ö'), s.count('l'), 'ab'.count(''), 'ab'.rfind('')
'aaa'.replace('a', 'bb', 2), 'aé'.replace('', '-'), s | replace('l', 1), ''.replace('', 'x'), 'aa' | replace('a', '', 1)
'12'.isdigit(), ''.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ' \n'.isspace(), 'a1'.islower(), 'Aa'.isupper(), '½'.isnumeric()
'a'.center(4), 'ab'.center(5, '*'), 'é'.ljust(3, '.'), 'a'.rjust(3), '-5'.zfill(4), 'a' | center(6)
'{} {}'.format(1, 'a'), '{1}{0}{x}{{}}'.format('a', 'b', x=none), '{!r:>6}|{:^4}|{:*<3}'.format('a', 'b', 1)
'{:05d} {:.2f} {:+} {:x} {:.1%} {:5} {:.2} {:e}'.format(-42, 1.005, 3, 255, 0.256, 1.5, 'abc', 1e3)
'%s %r %d %5.1f %-3s| %03d %X %%' % ('a', 'b', 2.9, 2.25, 'é', -4, 255), '%s' % xs, '%(b)s' % d, '%s-%s' | format(1, 2)
xs.index(1), xs.count(3), xs | length, s | length, d | count, missing | length, 'aé' | list, d | list, missing | list
missing | default('x'), nothing | default('x'), '' | d('x', true), missing | default, 0 | default(1, boolean=true)
'42' | int, ' 4_2 ' | int, '4.7' | int, 'x' | int, 'x' | int(7), nothing | int, -2.9 | int, 'ff' | int(base=16), true | int
'1.5' | float, 2 | float, 'x' | float, '1e3' | float, '0x1' | float, -3 | abs, -1.5 | abs, 1 | string, xs | string
2.5 | round, 2.675 | round(2), 3 | round, 1250 | round(-2), 2.1 | round(0, 'ceil'), 2.19 | round(1, 'floor')
'a\n\nb\n' | indent, 'a\nb' | indent(2, true), 'a\n\nb' | indent('> ', blank=true), '' | indent(first=true)
'one two three four five' | truncate(12), 'one two three four five' | truncate(12, true, '…', 0), 'short' | truncate(3)
('<a>' | safe + '<"&>') ~ '', ('<' + '>' | safe) ~ '', '<a>' | safe ~ '<', '<\'>' | e | e ~ ''
d | tojson, odd | tojson, odd | tojson(ensure_ascii=true), {1: 2, none: (3,), true: 1.0} | tojson, nothing | tojson
d | tojson(indent=2), xs | tojson(indent=0), xs | tojson(indent='\t'), d | tojson(separators=(',', ':'), sort_keys=true)
xs | first, xs | last, [] | first, 'éa' | first, d | last, missing | first, xs | reverse | list, 'aé' | reverse
xs | join, xs | join(', '), people | join('/', attribute='n'), d | join(1), xs | sum, people | sum('age', 1)
xs | sort, xs | sort(reverse=true), ['b', 'A', 'a'] | sort, ['b', 'A', 'a'] | sort(case_sensitive=true), [] | sort
people | sort(attribute='age,n') | map(attribute='n') | list, people | sort(true, attribute='age') | join(attribute='n')
d | dictsort, {'a': 2, 'b': 1} | dictsort(by='value'), d | dictsort(true, reverse=true) | map('first') | list
xs | min, xs | max, [] | max, people | min(attribute='n'), ['a', 'A', 'b'] | unique | list, xs | batch(2, 0) | list
xs | map('string') | list, people | map(attribute='pet.k', default='-') | list, ['a'] | map('replace', 'a', 'b') | list
xs | select('odd') | list, xs | reject('>', 1) | list, [0, 1, ''] | select | list, nothing | select | list
people | selectattr('pet') | list, people | rejectattr('age', 'equalto', 30) | list, people | selectattr('n', 'in', ['cy']) | list
d | items | list, missing | items | list, true if [] | select else false, (xs | select)[0], xs | select is sequence
range(3) | list, range(1, 7, 2) | list, range(3, 0, -1) | list, range(0) | list, dict(a=1), dict([('a', 1)], b=2), dict(d, b=0)
missing is defined, nothing is none, 1 is number, true is number, true is integer, 1.0 is float, 1 is boolean, 1 is true
s is iterable, d is sequence, missing is iterable, missing is sequence, nothing is iterable, d is mapping, s is not string
4 is even, 9 is divisibleby 3, 1 is in xs, 1 is eq 1, 1 is ne(1), 'a' is lower, false is sameas false, 0 is sameas false
'trim' is filter, 'odd' is test, 'nope' is test, range is defined, strftime_now('%d %b %Y %H:%M'), '{}{}'.format(*'ab')
""".strip().splitlines()

REFUSED_EXPRESSIONS = """
missing.x
missing[0]
missing + 1
missing()
missing | int
missing | tojson
missing < 1
'a' + 1
'a' + nothing
[1] + (2,)
1 / 0
1 % 0
1 < 'a'
1 in 'a'
1 in nothing
xs in d
nothing | length
nothing | list
nothing[1:]
xs | select | length
xs | select | tojson
xs | select | last
xs | items | list
xs[::0]
xs.append(1)
d.pop('b')
d.keys() | tojson
s.split('')
s.index('zz')
s | nope
s is nope
s | trim(1, 2)
s | replace('a')
s | indent(nope=1)
','.join(xs)
'%s %s' % 1
'%s' % (1, 2)
'{} {}'.format(1)
range(100001)
raise_exception('no')
1 +
(1
'open
""".strip().splitlines()

TEMPLATES = [
    "",
    "a\n",
    "a\r\nb\rc\n\n",
    "  {% if 1 %}\n  a\n  {% endif %}\n  {{ 1 }}\n b {% if 1 %} \nc{% endif %}",
    "a \n {%- if 1 -%} \n b \u2003{{- 1 -}}\u00a0 c  {%+ endif +%}\nd",
    "\t{%+ if 1 %}a{% endif %}  {% if 1 %}b{% endif %}\n  {% if 1 %}c{% endif %}{{ 1 }} {% if 1 %}d{% endif %}",
    "a\n  {# one\n two #}\nb {#- x -#} c{#+ y +#}\n{##}{#-#} d { } }} %}",
    " {% raw %}\n{{ x }} {% if %}\n {% endraw %}\na {%- raw -%} b {%- endraw -%} c",
    "{{ {'a': {'b': 1}} }}{{ 1, 2 }}{{ 3 -}} {{-1}}{{ 5 %3 }}{{ missing }}{{ nothing }}{{ 'a\\\nb' }}",
    "{% for x in range(4) %}{% if x == 0 %}a{% elif x == 1 %}b{% elif x == 2: %}c{% else %}d{% endif %}{% endfor %}",
    "{% if 0 %}{% else %}{% if 0 %}a{% endif %}b{% endif %}",
    "{% for x in xs %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last] }}"
    "{{ [loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b'), loop.changed(x > 2)] }}{% endfor %}",
    "{% for x in xs if x > 1 %}{{ x }}{{ loop.last }}{{ loop.length }}{% else %}no{% endfor %}",
    "{% set n = namespace(go=1) %}{% for x in xs if n.go %}{{ x }}{% set n.go = 0 %}{% endfor %}",
    "{% for x in missing %}a{% else %}b{% endfor %}{% for x in xs %}{% continue %}{% else %}c{% endfor %}",
    "{% for x in xs %}{% for y in xs %}{% if y == 1 %}{% break %}{% endif %}{{ y }}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}={{ v }};{% endfor %}{% for a, (b, c) in [(1, 'xy')] %}{{ c }}{% endfor %}",
    "{% for n in tree recursive %}{{ n.v }}@{{ loop.depth }}({{ loop(n.kids) }}){% endfor %}",
    "{% set a = 1 %}{% for x in xs %}{{ a }}{% set a = a + x %}{{ a }}{% endfor %}{{ a }}{{ x }}",
    "{% for x in xs %}{{ b }}{% if x == 3 %}{% set b = 1 %}{% endif %}{{ b }}{% endfor %}{% if 1 %}{% set c = 2 %}{% endif %}{{ c }}",
    "{% set n = namespace(t='', l=[]) %}{% for x in xs %}{% set n.t = n.t ~ x %}{% set n.l = n.l + [x] %}{% endfor %}{{ n }}",
    "{% set a = s + 'a' %}{% set b = a + 'b' %}{% set c = a + 'c' %}{{ [a, b, c] }}",
    "{% set a = [1] %}{% set b = a + [2] %}{% set c = a + [3] %}{{ [a, b, c, b + b] }}",
    "{% set n = namespace(t=s ~ 1) %}{% macro m() %}{% set n.t = 'x' %}{% endmacro %}{{ n.t + m() + n.t }}",
    "{% set a, b = 1, 2 %}{% set t | upper | trim %} x{{ a }}{% set b = 3 %} {% endset %}{{ t }}{{ b }}",
    "{% set g = xs | map('abs') %}{{ g | first }}{{ g | list }}{{ g | list }}",
    "{% with a = 1, xs = xs[0] %}{{ a }}{{ xs }}{% endwith %}{{ a }}{% filter upper %}a{{ s }}{% endfilter %}",
    "{% macro m(a, b=a + 1, c=none) %}{{ [a, b, c] }}{% endmacro %}{{ m(1) }}{{ m(1, c=3) }}{{ m(b=0) }}{{ m(**{'a': 5}) }}",
    "{% macro m(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1, 2, k=3) }}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{{ g() }}{% endmacro %}{% macro g() %}.{% endmacro %}{{ f(50) }}",
    "{% macro m() %}{{ late }}{{ x }}{% set late = 2 %}{% endmacro %}{% set late = 1 %}{% for x in xs %}{{ x }}{% endfor %}{{ late }}",
    "{% macro m() %}{{ late }}{{ x }}{% endmacro %}{% set late = 1 %}{% for x in xs %}{{ m() }}{% endfor %}",
    "{% macro m(t) %}<{{ caller(t) }}>{% endmacro %}{% for x in xs %}{% call(v) m(1) %}{{ v + x }}{% endcall %}{% endfor %}",
    "{% generation %}\n a{% set g = 1 %}\n{% endgeneration %}\nb{{ g }}",
    "{{ messages }}{{ tools }}{{ documents }}{{ bos_token }}",
]

REFUSED_TEMPLATES = [
    "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}",
    "{% macro m() %}{{ caller() }}{% endmacro %}{{ m() }}",
    "{% set d.b = 1 %}",
    "{% set a, b = xs %}",
    "{% for x in nothing %}{% endfor %}",
    "{% for x in xs %}{{ loop(xs) }}{% endfor %}",
    "{% if 1 %}",
    "{% endif %}",
    "{% for x in xs %}{% endif %}",
    "{% break %}",
    "{% include 'other' %}",
    "{# open",
    "{% raw %}open",
    "{{ }}",
]
