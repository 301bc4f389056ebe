"""The console, in a real browser."""

import json
import re
import shlex
import signal
import subprocess
import sys

import httpx2
import pytest
from playwright.sync_api import expect

from support.agent import FORECAST, MODEL, PERSON, THOUGHT, agent_cluster
from support.broker import any_port
from support.browser import FOREIGN_HOST, chromium, gated_model, watched_page
from support.cluster import STAGES
from support.http import CHAT, asking, base_url

COUNTED = "one two three"
MARKUP = "<img src=x onerror=alert(1)><b>it's</b> {{Count}} $(id)"
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def cluster(broker_url, tmp_path_factory):
    """Its `gateway` has no keys, and `keyed` is the address of one that has."""
    folder = tmp_path_factory.mktemp("console")
    with agent_cluster(broker_url, folder, data_dir=folder, lease=1) as cluster:
        cluster.hold, cluster.port = folder / "hold", any_port()
        starting = [cluster.launch(name, load_model=gated_model) for name in (*STAGES, "gateway")]
        cluster.gateway = cluster.start("gateway", api_key=(), port=cluster.port)
        cluster.by_name = {stage.name: stage.wait_ready() for stage in starting}
        cluster.address, cluster.keyed = base_url(cluster.gateway), base_url(cluster.by_name["gateway"])
        yield cluster


@pytest.fixture
def page(browser, cluster):
    with watched_page(browser) as page:
        page.goto(cluster.address)
        yield page
    cluster.hold.unlink(missing_ok=True)


@pytest.fixture
def http(cluster):
    with httpx2.Client(base_url=cluster.address, timeout=60, trust_env=False) as http:
        yield http


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return page.locator(".turn", has_text=text).last


def constrain(page, kind, text):
    page.get_by_label("Answer with").select_option(label=kind)
    page.get_by_role("textbox", name=kind).fill(text)


def held_turn(page, cluster):
    cluster.hold.touch()
    turn = send(page, "Count.")
    expect(turn.locator(".content")).to_have_text("one two")
    return turn


def test_a_conversation_shows_reasoning_apart_with_its_end_the_timings_and_the_prompt(page):
    expect(page.get_by_text("Write a message, or load an example.")).to_be_visible()
    turn = send(page, "Is water wet?")
    expect(turn.locator(".content")).to_have_text(FORECAST)
    expect(turn.locator(".reasoning .text")).to_have_text(THOUGHT)
    expect(turn.locator(".reasoning .end")).to_contain_text("the model closed it")
    expect(turn.locator(".facts")).to_contain_text("First token")

    page.get_by_label("Thinking budget").fill("2")
    turn = send(page, "And now?")
    expect(turn.locator(".reasoning .end")).to_contain_text("its budget ran out")
    turn.get_by_text("Rendered prompt").click()
    expect(turn.locator("details pre")).to_contain_text(re.compile(f"<\\|im_start\\|>.*{FORECAST}.*And now", re.S))


def test_every_example_is_accepted(page):
    examples = page.locator(".examples button")
    expect(examples).to_have_count(6)
    for example in examples.all():
        example.click()
        page.keyboard.press("Enter")
        expect(page.locator(".turn .facts")).to_contain_text("Total")


def test_a_tools_result_continues_the_conversation(page):
    page.get_by_role("button", name="Call a tool").click()
    page.keyboard.press("Enter")
    expect(page.locator(".turn .answer pre")).to_have_text('get_weather({"city": "Oslo"})')
    page.get_by_label("What get_weather returns").fill("wet")
    page.keyboard.press("Enter")
    expect(page.locator(".turn .content").last).to_have_text(FORECAST)


def test_a_bad_schema_is_explained_and_not_sent_and_a_good_one_gives_marked_fields(page):
    sent, verdict = [], page.locator("#verdict")
    page.on("request", lambda request: sent.append(request) if request.method == "PUT" else None)
    constrain(page, "JSON schema", '{"type": ')
    expect(verdict).to_contain_text("This is not JSON")
    constrain(page, "JSON schema", '{"type": "objekt"}')
    expect(verdict).to_contain_text("type")
    send(page, "Ada is 36.")
    expect(page.get_by_role("alert")).to_contain_text("Nothing was sent")
    expect(verdict.locator(".bad")).to_be_visible()
    assert sent == []

    constrain(page, "JSON schema", json.dumps(SCHEMA))
    expect(verdict).to_have_text("Valid.")
    turn = send(page, "Ada is 36.")
    expect(turn.locator(".fields td")).to_have_text(["name", "Ada", "1.00", "age", "36", "1.00"])
    turn.get_by_role("button", name="JSON").click()
    assert json.loads(turn.locator(".content").inner_text()) == PERSON

    # The script knows neither field, so the model guesses the first, and the second is too long to finish.
    unknown = {"pick": {"enum": list("vwxyz")}, "story": {"enum": ["a" * 200, "b"]}}
    constrain(page, "JSON schema", json.dumps({"type": "object", "properties": unknown, "required": list(unknown)}))
    page.get_by_label("Max tokens").fill("60")
    page.get_by_label("Temperature").fill("0")
    expect(send(page, "Guess.").locator(".fields .badge")).to_contain_text(["unsure", "shortened"])


def test_a_reload_in_the_middle_of_an_answer_goes_on_where_it_was(page, cluster):
    turn = held_turn(page, cluster)
    page.reload()
    expect(turn.locator(".content")).to_have_text("one two")
    cluster.hold.unlink()
    expect(turn.locator(".badge")).to_have_text("stop")
    expect(turn.locator(".content")).to_have_text(COUNTED)
    expect(page.locator(".turn")).to_have_count(1)


def test_stop_cancels_and_so_does_a_requests_own_page(page, cluster, http):
    turn = held_turn(page, cluster)
    page.get_by_role("button", name="Stop").click()
    expect(turn.locator(".badge")).to_have_text("cancelled")
    cluster.hold.unlink()
    expect(send(page, "Is water wet?").locator(".badge")).to_have_text("stop")

    cluster.hold.touch()
    http.put("/v1/requests/elsewhere", json=asking("Count."))
    page.get_by_role("link", name="Requests").click()
    expect(page.locator("table.open tr", has_text="elsewhere")).to_contain_text("running")
    page.get_by_role("link", name="elsewhere").click()
    page.get_by_role("button", name="Cancel the request").click()
    expect(page.locator(".timeline li").last).to_contain_text("Ended with cancelled")


def test_markup_in_a_prompt_and_an_answer_stays_text_in_every_view_and_snippet(page):
    constrain(page, "Regex", re.escape(MARKUP).replace("\\ ", " "))
    turn = send(page, MARKUP)
    expect(turn.locator(".content")).to_have_text(MARKUP)
    for summary in ("Rendered prompt", "Copy the request"):
        turn.get_by_text(summary).click()
    snippets = {}
    for language in ("curl", "nats", "Python"):
        turn.get_by_role("button", name=language).click()
        snippets[language] = turn.locator("pre").last.inner_text()
    expect(page.locator("main img, main b")).to_have_count(0)
    turn.get_by_role("link", name="Timeline").click()
    expect(page.locator(".request .content")).to_have_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(0)
    page.get_by_role("link", name="← Requests").click()
    expect(page.locator("table.ended bdi").first).to_have_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(0)

    body = json.loads(shlex.split(snippets["curl"])[-1])
    assert body["messages"] == [{"role": "user", "content": MARKUP}]
    assert json.loads(shlex.split(snippets["nats"])[-1]) == body
    assert "{{" not in snippets["nats"]


def test_the_copied_curl_and_python_give_the_same_answer(page, cluster):
    turn = send(page, "Is water wet?")
    turn.get_by_text("Copy the request").click()
    for language, program in (("curl", ["sh", "-c"]), ("Python", [sys.executable, "-P", "-c"])):
        turn.get_by_role("button", name=language).click()
        environment = {"PATH": "/usr/bin:/bin", "HEADRACE_NATS_URL": cluster.url, "PYTHONUTF8": "1"}
        output = subprocess.check_output([*program, turn.locator("pre").last.inner_text()], env=environment)
        assert FORECAST in output.decode()


def test_a_killed_worker_shows_in_the_pipeline_and_as_a_takeover_in_the_timeline(page, cluster):
    turn, decode = held_turn(page, cluster), page.locator("[data-stage=decode]")
    page.get_by_role("link", name="Pipeline").click()
    expect(page.locator(".stage h2")).to_have_text(["gateway", *STAGES])
    expect(page.get_by_text("New requests are served.")).to_be_visible()
    expect(decode).to_contain_text("holds 1")
    expect(page.locator(".storage")).to_contain_text("results")
    expect(page.get_by_role("img", name=re.compile("Tokens a second"))).to_be_visible()

    cluster.by_name["decode"].kill()
    expect(decode.locator(".badge")).to_have_text(["no worker", "gone"])
    expect(page.locator(".note.bad")).to_contain_text("No decode stage is running.")
    cluster.hold.unlink()
    cluster.by_name["decode"] = cluster.start("decode", load_model=gated_model)
    expect(page.get_by_text("New requests are served.")).to_be_visible()

    page.get_by_role("link", name="Try").click()
    expect(turn.locator(".content")).to_have_text(COUNTED)
    turn.get_by_role("link", name="Timeline").click()
    page.reload()  # The link stands on its own.
    steps = page.locator(".timeline li")
    expect(steps.last).to_contain_text("Ended with stop")
    types = [step.get_attribute("data-type") for step in steps.all()]
    assert types == ["received", "accepted", "started", "reasoning", "reasoning_end", "content", "takeover", "done"]


def test_requests_are_paged_and_filtered_and_new_ones_appear(page, http):
    for number in range(30):
        http.put(f"/v1/requests/row-{number}", json={"prompt": "a", "top_p": 2})
    ended, links = page.get_by_role("region", name="Ended"), page.locator("table.ended a")
    page.goto(f"{page.url}#/requests?id=row-&outcome=invalid_request")
    expect(ended.get_by_role("button", name="Older")).to_be_enabled()
    for number in range(30):
        http.get(f"/v1/requests/row-{number}/events")  # It returns when the request has ended.
    page.reload()
    expect(links).to_have_count(25)
    first_page = links.all_inner_texts()
    ended.get_by_role("button", name="Older").click()
    expect(links).to_have_count(5)
    assert {*first_page, *links.all_inner_texts()} == {f"row-{number}" for number in range(30)}

    page.get_by_label("Outcome").select_option("length")
    expect(ended).to_contain_text("No request matches.")
    http.put("/v1/requests/row-late", json={"prompt": "a", "max_tokens": 1})
    expect(links).to_have_text(["row-late"])


def test_every_view_says_when_the_gateway_is_lost_and_recovers(page, cluster):
    turn = held_turn(page, cluster)
    (other_tab := page.context.new_page()).goto(f"{cluster.address}#/requests")
    expect(other_tab.locator("table.open")).to_contain_text("running")
    cluster.gateway.send(signal.SIGKILL)
    expect(page.locator("#banner")).to_contain_text("Disconnected")
    for view, words in (("Pipeline", "the last status that came"), ("Requests", "once the gateway answers")):
        page.get_by_role("link", name=view).click()
        expect(page.locator("main")).to_contain_text(words)
    page.get_by_role("link", name="Try").click()
    constrain(page, "Regex", "a+")
    expect(page.locator("#verdict")).to_contain_text("does not answer")
    cluster.hold.unlink()
    cluster.gateway = cluster.start("gateway", api_key=(), port=cluster.port)
    expect(turn.locator(".content")).to_have_text(COUNTED)
    expect(page.locator("#verdict")).to_have_text("Valid.")
    expect(other_tab.locator("table.ended a").first).to_contain_text("try-")
    expect(other_tab.locator("table.open")).to_have_count(0)
    expect(page.locator("#banner")).to_be_empty()


def test_each_tenant_signs_in_and_sees_its_own_requests_alone(page, cluster):
    def sign_in(key):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")

    urls = []
    page.goto("about:blank")  # The other gateway's page may not have asked for its icon yet.
    page.on("request", lambda request: urls.append(request.url))
    page.goto(cluster.keyed)
    sign_in("wrongkey")
    expect(page.get_by_role("alert")).to_contain_text("does not accept")
    sign_in("other")
    expect(page.locator("#deployment")).to_contain_text(f"{MODEL}tenant bolt")
    send(page, "Is water wet?").get_by_role("link", name="Timeline").click()
    expect(page.locator(".request .content")).to_have_text(FORECAST)

    page.get_by_role("button", name="Sign out").click()
    sign_in("k")
    expect(page.locator("main")).to_contain_text("No request has this id.")
    page.get_by_role("link", name="← Requests").click()
    expect(page.locator("main")).to_contain_text("No request has ended yet.")
    page.get_by_role("link", name="Try").click()
    expect(page.get_by_text("Write a message")).to_be_visible()
    assert [url for url in urls if "other" in url or "wrongkey" in url or not url.startswith(cluster.keyed)] == []


def test_no_view_is_wider_than_a_phone(page, http):
    page.set_viewport_size({"width": 360, "height": 700})
    http.put(f"/v1/requests/{'w' * 128}", json=asking("Is water wet?"))
    constrain(page, "JSON schema", json.dumps(SCHEMA))
    send(page, f"Ada {'w' * 128}").get_by_text("Copy the request").click()
    views = {"try": ".fields td", "pipeline": ".stage", "requests": "td", f"requests/{'w' * 128}": ".timeline li"}
    for path, part in views.items():
        page.goto(f"{http.base_url}#/{path}")
        expect(page.locator(part).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path


def test_a_page_of_another_site_can_neither_read_nor_send(browser, cluster, http):
    statuses = """async ([address, chat, body]) => {
        const status = async (path, options) => (await fetch(path, options)).status;
        await fetch(`${address}${chat}`, {method: "POST", mode: "no-cors", body});
        return [
            await status("/v1/requests"),
            await status("/v1/requests/rebound", {method: "PUT", body}),
            await status(chat, {method: "POST", body}),
            await status("/v1/files"),
            await status("/v1/files", {headers: {"accept-language": "", "sec-fetch-mode": "cors"}}),
        ];
    }"""
    with watched_page(browser) as page:
        page.goto(f"http://{FOREIGN_HOST}:{cluster.port}/")
        expect(page.locator("#banner")).to_contain_text("--allowed-host")
        page.goto(f"http://{FOREIGN_HOST}:{cluster.port}/live")  # It has no policy that would stop the calls.
        with page.expect_response(f"{cluster.address}{CHAT}") as cross_site:
            assert page.evaluate(statuses, [cluster.address, CHAT, json.dumps(asking("Hi"))]) == [403] * 5
    assert cross_site.value.status == 403
    own_name = {"host": "llm.example.com"}
    assert http.post(CHAT, json=asking("Is water wet?"), headers=own_name).status_code == 200
    assert [http.get(path, headers=own_name).status_code for path in ("/v1/models", "/v1/files")] == [200, 200]
