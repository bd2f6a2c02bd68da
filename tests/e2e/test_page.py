"""The chat page, in headless Chromium. A grammar in each request makes a random model say what we want."""

import base64
import io
import json
import re

import pytest
from browser import Browser
from PIL import Image
from serving import CHAT, HELLO, VISION_MODEL, Server
from support import ingot
from test_serve_soak import make_embedder

KEY = "sésame"
TEMPLATE = (
    "{% for m in messages %}<|start_header_id|>{{ m.role }}\n{% if m.reasoning_content %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|eot_id|>{% endfor %}"
    "{% if add_generation_prompt %}<|start_header_id|>assistant\n"
    "{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)
STEER = """
window.sent = [];
window.confirm = () => !window.declines;
const plainFetch = fetch;
window.fetch = (path, options) => {
  if (!options.body) return plainFetch(path, options);
  sent.push(JSON.parse(options.body));
  return plainFetch(path, { ...options, body: JSON.stringify({ ...sent.at(-1), ...window.extra }) });
};"""
ANSWER = """## Casting

An ingot is **cast**, not *forged*; call `pour()` twice:

1. Melt it
   - slowly
2. Pour it

```c
if (heat < melting_point && *metal != '<') return wait_for_the_furnace(furnace, metal, heat);
```

| metal | melts at |
| --- | --- |
| tin | 232 °C |"""


@pytest.fixture(scope="module")
def embedder(chat_folder, tmp_path_factory):
    return make_embedder(chat_folder, tmp_path_factory.mktemp("page") / "embedder")


@pytest.fixture(scope="module")
def server(chat_model, embedder, tmp_path_factory):
    template = tmp_path_factory.mktemp("page") / "thinking.jinja"
    template.write_text(TEMPLATE)
    models = [embedder, chat_model, chat_model, VISION_MODEL]
    models += [f"--alias={name}" for name in ("embedder", "first", "<b>second</b>", "vision")]
    with Server(
        *models, "--api-key", KEY, "--chat-template-file", template, "-t", 1, "--image-max-tokens", 16
    ) as running:
        yield running


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("chromium")) as tab:
        tab.call("Page.addScriptToEvaluateOnNewDocument", source=STEER)
        yield tab


@pytest.fixture
def page(browser, server):
    """A new chat, with the key entered. It must throw nothing, and ask only our server."""
    browser.screen(900, 800)
    browser.open(server.url + "/page/style.css")
    browser.run(f"localStorage.clear(); sessionStorage.clear(); sessionStorage['ingot.key'] = '\"{KEY}\"'")
    browser.call("Storage.clearDataForOrigin", origin=server.url, storageTypes="indexeddb")
    browser.events.clear()
    browser.open(server.url)
    browser.wait("$('model').value")
    yield browser
    assert not browser.seen("Runtime.exceptionThrown")
    assert not [entry for entry in browser.seen("Log.entryAdded") if entry["entry"]["source"] == "security"]
    for request in browser.seen("Network.requestWillBeSent"):
        assert request["request"]["url"].startswith((server.url + "/", "data:"))


def saying(text):
    return {"grammar": "root ::= " + json.dumps(text, ensure_ascii=False), "thinking_budget": 0}


def ask(page, prompt, wait=True, **extra):
    """Returns the request that the page made."""
    page.run(f"window.extra = {json.dumps(extra)}; sent.length = 0")
    page.type("#prompt", prompt)
    return page.wait("$('stop').hidden && sent[0]" if wait else "sent[0]")


def press(page, selector, **extra):
    """Clicks a button that asks the model. Returns the contents of the request's messages."""
    page.run(f"window.extra = {json.dumps(extra)}; sent.length = 0")
    page.click(selector)
    return [message["content"] for message in page.wait("$('stop').hidden && sent[0]")["messages"]]


def reload(page, server):
    page.open(server.url)
    page.wait("$('model').value")


def shown(page):
    return page.all(".user, .answer")


def choose(page, name, value):
    page.run(f"$('{name}').value = {json.dumps(value)}; $('{name}').dispatchEvent(new Event('change'))")


def rendered(page, text):
    script = f"(node => (markdown(node, {json.dumps(text)}), node.innerHTML))(document.createElement('div'))"
    return page.run(script).replace(' dir="auto"', "")


def test_the_files_need_no_key_and_forbid_other_sources(server):
    index = server.get("/")
    assert index.headers["Content-Type"] == "text/html; charset=utf-8"
    policy = dict(rule.split(" ", 1) for rule in index.headers["Content-Security-Policy"].split("; "))
    assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
    assert set(policy.values()) == {"'none'", "'self'", "data:", "'script'"}
    files = re.findall(r'"(page/[^"]+)"', index.data.decode())
    assert files and all(server.get("/" + name).status == 200 for name in files)
    assert [server.get(path).status for path in ("/page/", "/page/../health", "/pages")] == [404, 404, 401]


@pytest.mark.parametrize("key", [[], ["--api-key", "k"]])
def test_its_own_origin_needs_a_known_name_or_a_key(chat_model, key):
    with Server(chat_model, "-c", 256, "--host", "0.0.0.0", *key) as server:
        server.host = "127.0.0.1"

        def status(host, origin):
            headers = {"Host": host, "Origin": origin, "Authorization": "Bearer k"}
            return server.post(CHAT, {"messages": HELLO, "max_tokens": 1}, headers).status

        assert (
            status("127.0.0.1:80", "http://127.0.0.1:80") == status("localhost", "https://localhost") == 200
        )
        assert status("127.0.0.1:80", "http://127.0.0.1:81") == status("localhost", "null") == 403
        assert status("box.test", "http://box.test") == (200 if key else 403)


def test_it_asks_for_the_key(page, server):
    page.run("sessionStorage.clear()")
    page.open(server.url)
    assert "needs an API key" in page.wait("$('notice').textContent")
    page.screenshot("key")
    page.type("#key", "wrong")
    page.wait("$('notice').textContent.includes('is wrong')")
    page.type("#key", KEY)
    page.wait("$('notice').hidden")
    assert page.all("#model option") == ["first", "<b>second</b>", "vision"]
    assert KEY not in page.run("JSON.stringify(localStorage)")


def test_a_conversation_with_reasoning(page, server):
    choose(page, "model", "<b>second</b>")
    choose(page, "system", "Be brief.")
    choose(page, "temperature", "0")
    thinking = {"chat_template_kwargs": {"enable_thinking": True}, "thinking_budget": 30}
    ask(page, "What is an ingot?", **saying(ANSWER) | thinking)
    (thought,) = page.all(".thinking div")
    assert thought and page.all(".thinking div", "checkVisibility()") == [False]
    assert page.all(".answer :is(h3, strong, em, li li, td)") == [
        "Casting",
        "cast",
        "forged",
        "slowly",
        "tin",
    ] + ["232 °C"]
    assert re.fullmatch(r"<b>second</b> · \d{3} tokens( · [\d.]+ tokens/s)?", page.all(".figures")[0])
    page.screenshot("light")
    page.click("summary")
    assert page.all(".thinking div", "checkVisibility()") == [True]
    page.click(".copy")
    assert page.run("String(getSelection())").startswith("if (heat < melting_point")

    reload(page, server)
    request = ask(page, "More", max_tokens=2, **saying("abcdef"))
    assert (request["model"], request["temperature"]) == ("<b>second</b>", 0)
    assert [message["content"] for message in request["messages"]] == [
        "Be brief.",
        "What is an ingot?",
        ANSWER,
        "More",
    ]
    assert request["messages"][2]["reasoning_content"] == thought
    assert page.all(".figures")[1].endswith("cut off at the token limit")
    page.click("#clear")
    assert len(ask(page, "Again", **saying("ok"))["messages"]) == 2


def test_stop_ends_the_reply_on_the_server_too(page, server):
    letters = server.post("/tokenize", {"model": "first", "content": "x y"}, {"x-api-key": KEY}).json[
        "tokens"
    ]
    ask(page, "Go on", wait=False, logit_bias=dict.fromkeys(letters, 100))
    size = page.wait("$('log').textContent.includes('tokens/s') && $('log').textContent.length")
    page.wait(f"$('log').textContent.length > {size} + 10")
    page.click("#stop")
    page.wait("$('stop').hidden")
    assert page.all(".figures")[0].endswith("tokens/s · stopped") and page.run("$('notice').hidden")
    page.wait(
        f"request('metrics', '{KEY}').then((r) => r.text()).then((t) => !/sequences_running.* [1-9]/.test(t))"
    )
    assert ask(page, "Thanks", **saying("ok"))["messages"][1]["content"].strip() == page.all(".answer")[0]


def test_a_refused_turn_goes_back_to_the_composer(page):
    choose(page, "temperature", "3")
    ask(page, "Keep this")
    assert "temperature" in page.run("$('notice').textContent")
    assert page.run("$('prompt').value") == "Keep this" and not page.all("article")


def test_markup_stays_text(page):
    markup = '<img src=/x onerror="window.ran=1"><script>window.ran=1</script> &amp; [a](/y) ![b](/z)'
    ask(page, markup, **saying(f"{markup}\n\n- **{markup}**\n\n```<u>\n{markup}\n```"))
    assert page.all(".user, .answer > p, strong, pre") == [markup] * 4
    assert not page.all("#log :is(img, script, a, u)") and not page.run("window.ran")
    assert page.run("try { $('log').innerHTML = '<b>'; } catch (problem) { problem.name }") == "TypeError"
    page.events[:] = [event for event in page.events if event.get("method") != "Log.entryAdded"]


def test_markdown(page):
    cases = {
        "*a **b** c*": "<p><em>a <strong>b</strong> c</em></p>",
        "***d*** ~~e~~": "<p><strong><em>d</em></strong> <del>e</del></p>",
        "snake_case_name, 2*3*4, a * b * c, **open": "<p>snake_case_name, 2*3*4, a * b * c, **open</p>",
        "\\*a\\* `*b*` `` ` `` _c_": "<p>*a* <code>*b*</code> <code>`</code> <em>c</em></p>",
        "a\n3. b\n\n4. c": '<p>a</p><ol start="3"><li><p>b</p></li><li><p>c</p></li></ol>',
        "1. a\n- b": '<ol start="1"><li><p>a</p></li></ol><ul><li><p>b</p></li></ul>',
        "> a\n> b\n\n---": "<blockquote><p>a\nb</p></blockquote><hr>",
    }
    assert {text: rendered(page, text) for text in cases} == cases
    assert rendered(page, "1. a\n   ```\n   *b*\n\n    c").endswith(
        "<code>*b*\n\n c</code></pre></div></li></ol>"
    )
    assert rendered(page, ">" * 50000 + "- " * 50000).count("<blockquote>") == 12


def test_markdown_loses_no_letter_and_streams_to_the_same(page):
    script = """(() => {
      const pieces = ["*", "**", "_", "`", "```\\n", "~~", "\\n", "\\n\\n", "- ", "1. ", "> ", "# ",
                      "|", "|-|\\n", " ", "  ", "\\\\", "\\r", "x", "z"];
      const letters = (text) => text.replace(/[^xz]/g, "");
      let seed = 1;
      for (let round = 0; round < 300; round++) {
        const whole = document.createElement("div"), streamed = whole.cloneNode();
        let text = "";
        for (let i = 0; i < 16; i++)
          markdown(streamed, (text += pieces[(seed = (seed * 48271) % 2147483647) % 20]));
        markdown(whole, text);
        if (!whole.isEqualNode(streamed) || letters(whole.textContent) !== letters(text)) return text;
      }
    })()"""
    assert page.run(script) is None


def test_images_go_as_data_urls(page, server, tmp_path):
    small, photo, other = tmp_path / "small.png", tmp_path / "photo.jpg", tmp_path / "notes.png"
    Image.linear_gradient("L").save(small)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (4096, 1024), "teal").save(photo, exif=turned)
    other.write_text("no image")
    page.choose_files("#files", small)
    assert page.wait("$('notice').textContent") == "first takes no images." and page.run(
        "$('attach').disabled"
    )
    choose(page, "model", "vision")
    page.choose_files("#files", small, other, photo, small)
    page.wait("$('attached').children.length == 3")
    assert "notes.png is not an image" in page.run("$('notice').textContent")
    page.click("#attached button")
    page.screenshot("attached")
    first, second, text = ask(page, "Which?", **saying("Both"))["messages"][0]["content"]
    assert text == {"type": "text", "text": "Which?"} and first["type"] == "image_url"
    assert (
        first["image_url"]["url"] == "data:image/png;base64," + base64.b64encode(small.read_bytes()).decode()
    )
    kind, data = second["image_url"]["url"].split(",")
    assert kind == "data:image/jpeg;base64" and Image.open(io.BytesIO(base64.b64decode(data))).size == (
        512,
        2048,
    )
    reload(page, server)
    assert page.all(".user img", "src") == [first["image_url"]["url"], second["image_url"]["url"]]
    assert page.run("$('model').value") == "vision" and page.all(".answer") == ["Both"]
    page.click(".edit")
    page.click(".editor .chip")
    page.screenshot("edit-images")
    assert press(page, ".editor .main", **saying("One")) == [[first, text]]


def test_a_dark_phone(page):
    def brightness():
        return int(re.search(r"\d+", page.run("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness() > 200
    page.screen(360, 740, phone=True, scheme="dark")
    page.wait("document.documentElement.className == 'dark'")
    page.run(f"window.extra = {json.dumps(saying(ANSWER))}")
    page.type("#prompt", "What is an ingot?")
    assert page.run("$('prompt').value") == "What is an ingot?\n"
    page.click("#send")
    page.wait("sent.length && $('stop').hidden")
    page.screenshot("phone")
    page.click("#show-chats")
    page.screenshot("phone-chats")
    page.click("#chats .open")
    assert page.run("$('chats').hidden")
    page.click("#show-settings")
    page.screenshot("phone-settings")
    assert brightness() < 50 and set(page.all("html, #log, #settings, header, footer", "scrollWidth")) == {
        360
    }
    assert page.all("#send", "getBoundingClientRect().bottom")[0] <= 740
    choose(page, "theme", "light")
    assert brightness() > 200


def test_a_server_whose_models_do_not_chat(browser, embedder, chat_model, tmp_path):
    base = tmp_path / "base.gguf"
    ingot("patch", chat_model, "--remove", "tokenizer.chat_template", "-o", base)
    with Server(embedder, base, "-t", 1, "-c", 256) as server:
        browser.open(server.url)
        assert "can chat. It has embedder, base," in browser.wait("$('notice').textContent")
        browser.type("#prompt", "Hi")
        assert browser.all("#model option") == [] and browser.run("$('send').disabled && !sent.length")


def test_regenerating_and_editing_keep_the_earlier_versions(page, server):
    ask(page, "One", **saying("a"))
    ask(page, "Two", **saying("b"))
    assert press(page, ".regenerate", **saying("c")) == ["One", "a", "Two"]
    assert shown(page) == ["One", "a", "Two", "c"] and page.all(".version") == ["2/2"]

    page.click("section:first-child .edit")
    page.click(".editor .cancel")
    page.click("section:first-child .edit")
    assert page.all(".editor textarea", "value") == ["One"]
    page.screenshot("edit")
    page.run("window.extra = { temperature: 3 }")
    page.type(".editor textarea", "Uno")
    page.wait("$('stop').hidden && !$('notice').hidden")
    assert page.all(".editor textarea", "value") == ["Uno"] and page.all(".answer") == ["a", "c"]
    assert press(page, ".editor .main", **saying("d")) == ["Uno"]

    reload(page, server)
    assert shown(page) == ["Uno", "d"]
    page.click(".earlier")
    assert shown(page) == ["One", "a", "Two", "c"] and page.all(".version") == ["1/2", "2/2"]
    page.click(".earlier")
    request = ask(page, "Three", **saying("e"))
    assert [message["content"] for message in request["messages"]] == ["One", "a", "Two", "b", "Three"]
    page.screenshot("versions")


def test_chats_outlast_the_tab_with_their_own_settings(page, server):
    page.screen(1280, 800)
    page.wait("!$('chats').hidden")
    choose(page, "system", "Be brief.")
    ask(page, "<i>Metals</i>", **saying(ANSWER))
    page.click("#clear")
    choose(page, "system", "Rhyme.")
    choose(page, "model", "<b>second</b>")
    ask(page, "A poem, please, about casting metal into long bars", **saying("No."))
    page.run("sessionStorage.removeItem('ingot.chat')")  # as in a new tab
    reload(page, server)
    assert shown(page) == [] and page.all("#chats .open")[1] == "<i>Metals</i>"
    page.click("#chats .open")
    page.wait("$('log').children.length")
    page.screenshot("wide")
    request = ask(page, "More", **saying("ok"))
    assert (request["model"], request["messages"][0]["content"]) == ("first", "Be brief.")
    assert page.all("#chats .open", "ariaCurrent") == ["true", "false"]

    page.run("window.declines = true")
    page.click("#chats .remove")
    page.run("window.declines = false")
    page.click("#chats li:first-child .remove")
    page.wait("$('chat-list').children.length == 1")
    assert shown(page) == [] and page.all("#chats .open")[0].startswith("A poem")
    (kept,) = page.run("saved.chats()")
    page.click("#remove-all")
    page.wait("$('remove-all').hidden")
    assert page.run(f"saved.turns('{kept['id']}')") == []


def test_a_reply_that_is_left_stays_in_its_chat(page, server):
    letters = server.post("/tokenize", {"model": "first", "content": "x y"}, {"x-api-key": KEY}).json[
        "tokens"
    ]
    for prompt, leave in [("Reload", lambda: reload(page, server)), ("Switch", lambda: page.click("#clear"))]:
        ask(page, prompt, wait=False, logit_bias=dict.fromkeys(letters, 100))
        page.wait("$('chat-list').children.length && !!document.querySelector('[aria-busy=true] p')")
        leave()
        page.wait("$('stop').hidden")
    assert shown(page) == []
    page.click("#show-chats")
    page.click("#chats .open")
    page.wait("$('log').children.length == 2")
    assert [figures.split(" · ")[-1] for figures in page.all(".figures")] == ["broken off", "stopped"]


def test_the_chat_of_the_last_release_is_taken_over(page, server):
    turn = {"prompt": "Old", "images": [], "reasoning": "", "answer": "Yes", "figures": "1 token"}
    page.run(f"sessionStorage['ingot.turns'] = {json.dumps(json.dumps([turn, turn]))}")
    for _ in range(2):
        page.run("saveChat({ heading: { ...chat.heading, last: 'never kept' } })")
        reload(page, server)
        assert shown(page) == ["Old", "Yes"] * 2 and page.all("#chats .open") == ["Old"]


def test_it_works_without_storage_and_says_so(page):
    page.run(
        "IDBDatabase.prototype.transaction = () => { throw new DOMException('', 'QuotaExceededError'); }"
    )
    ask(page, "One", **saying("a"))
    assert "could not keep the chat (QuotaExceededError)" in page.run("$('notice').textContent")
    assert len(ask(page, "Two", **saying("b"))["messages"]) == 3
