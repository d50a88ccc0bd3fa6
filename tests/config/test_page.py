"""The status page, in Chromium and over plain HTTP."""

import asyncio
import base64
import contextlib
import hashlib
import json
import math
import os
import re
import sqlite3
import subprocess
import time
from unittest import mock

import pytest
from playwright.sync_api import expect

from onceward.config.answers import NodeStatus, Status
from onceward.config.center import page as status_page
from onceward.config.center.page.nodes import Filter, Fleet, Listing
from onceward.config.center.server import allow_many_sockets
from tests.support import chromium, processes
from tests.support.edge import ADMIN, NODE
from tests.support.fleet import run_agents
from tests.support.nginx import in_front_of
from tests.support.waiting import PATIENCE, until

MARKUP = "<img src=x onerror=alert(1)>\"'&"
OPTIONS = ["--disable-quic", "--no-proxy-server"]
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture
def page(stack):
    return chromium.new_page(stack, 1200, 900, args=OPTIONS)


def log_in(page, token):
    page.get_by_label("Admin token").fill(token)
    page.get_by_role("button", name="Log in").click()


def open_page(page, address, token=ADMIN):
    page.goto(address)
    log_in(page, token)
    expect(page).to_have_url(address)
    page.wait_for_load_state()


def trust_in(pem):
    """Return the option that makes Chromium accept this certificate's key, and no other."""
    key = subprocess.check_output(["openssl", "pkey", "-in", pem, "-pubout", "-outform", "DER"])
    digest = base64.b64encode(hashlib.sha256(key).digest()).decode()
    return f"--ignore-certificate-errors-spki-list={digest}"


def post_login(edge, token=ADMIN, **options):
    return edge.client.post(f"{edge.center.url}/login", data={"token": token}, **options)


def get(edge, address, headers=None):
    return edge.client.get(f"{edge.center.url}/{address}", headers=headers)


def new_token(edge, *words):
    return max(edge.config("token", "create", *words).split(), key=len)


def add_nodes(edge, count):
    """Store the reports of edge-1 and so on, which run version 1. The even ones are in the EU."""
    at = time.time()
    same = {"config": "app", "ack_version": 1, "ack_hash": edge.status()["hash"], "mode": "push"}
    same |= dict.fromkeys(["rejected", "applying", "reason", "trouble"], "")
    same |= {"online_until": at + 3600, "heard_at": at - 300}
    columns, places = ", ".join(same), ", ?" * len(same)
    with contextlib.closing(sqlite3.connect(edge.database, PATIENCE)) as db, db:
        db.executemany(
            f"INSERT INTO onceward_config_nodes (node, labels, {columns}) VALUES (?, ?{places})",
            [
                (f"edge-{n}", f"region={'us' if n % 2 else 'eu'}", *same.values())
                for n in range(1, count + 1)
            ],
        )


def change_nodes(edge, statement, nodes):
    with contextlib.closing(sqlite3.connect(edge.database, PATIENCE)) as db, db:
        db.executemany(f"{statement} WHERE node = ?", [[node] for node in nodes])


def reject(edge, nodes, reason="no"):
    offer = "{version}.{attempt}.{hash:.16}".format(**edge.status())
    rejecting = f"UPDATE onceward_config_nodes SET rejected = '{offer}', reason = '{reason}'"
    change_nodes(edge, rejecting, nodes)


def canaries_of(edge):
    return [node["node"] for node in edge.status()["nodes"] if node["canary"]]


def test_from_login_to_logout_with_names_and_contents_as_text(edge, page):
    asked, errors = [], []
    page.on("request", lambda request: asked.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))

    def check(config):
        if config.version == 2:
            raise type(MARKUP, (Exception,), {})

    edge.in_memory(MARKUP, name=MARKUP, check=check)
    edge.in_memory("edge-2", name=MARKUP)
    edge.publish({MARKUP: "one\n"}, "-m", MARKUP, name=MARKUP)
    page.goto(edge.center.url)
    log_in(page, NODE)
    expect(page.get_by_role("alert")).to_contain_text("not the admin token")
    log_in(page, ADMIN)
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("#count-applied")).to_have_text("2")

    edge.publish({MARKUP: f"{MARKUP}</pre><script>alert(1)</script>\n"}, name=MARKUP)
    expect(page.locator("#behind")).to_contain_text(f"check raised {MARKUP}")
    expect(page.locator("h1")).to_have_text(f"{MARKUP} version 2")
    page.locator("#grid .rejected").hover()
    expect(page.locator("#detail")).to_contain_text(f"{MARKUP}: rejected, runs 1")
    page.get_by_label("Find a node").fill("edge-2")
    expect(page.locator("#grid .cell:not(.dimmed)")).to_have_class(["cell applied"])
    assert page.locator("img").count() == 0

    page.get_by_role("link", name="Changes").first.click()
    expect(page.locator("pre .removed")).to_have_text("-one")
    expect(page.locator("pre .added")).to_have_text(f"+{MARKUP}</pre><script>alert(1)</script>")
    assert (page.locator("img").count(), page.evaluate("document.cookie")) == (0, "")

    page.go_back()
    edge.center.stop()
    expect(page.locator("#stale")).to_be_visible()
    edge.center.start()
    expect(page.locator("#stale")).to_be_hidden()
    page.get_by_role("button", name="Log out").click()
    page.goto(edge.center.url)
    expect(page.get_by_label("Admin token")).to_be_visible()
    assert (errors, [url for url in asked if not url.startswith(edge.center.url)]) == ([], [])


def test_each_page_needs_a_session_and_a_session_is_no_token(edge):
    edge.publish({"a": "s3cret"})
    for path in ("/", "/status", "/changes", "/session"):
        assert edge.http("GET", path, token=None).headers["location"].partition("?")[0] == "login"
    login = post_login(edge)
    cookie = login.headers["set-cookie"]
    assert (ADMIN in cookie, "HttpOnly" in cookie, "Secure" in cookie) == (False, True, False)
    shown = edge.http("GET", "/changes", token=None)
    assert ("s3cret" in shown.text, shown.headers["cache-control"]) == (True, "no-store")
    assert "default-src 'none'" in shown.headers["content-security-policy"]
    assert edge.http("POST", "/config/rollback", token=None).status_code == 401
    proxied = post_login(edge, headers={"X-Forwarded-Proto": "https"})
    assert "Secure" in proxied.headers["set-cookie"]

    # The first login has ended with the second, and the second ends with the logout.
    kept = [{"Cookie": each.headers["set-cookie"].partition(";")[0]} for each in (login, proxied)]
    assert [get(edge, "changes?name=app", each).status_code for each in kept] == [303, 200]
    both = {"Cookie": f"{kept[1]['Cookie']}; {kept[0]['Cookie']}"}
    assert get(edge, "changes?name=app", both).status_code == 200
    edge.client.post(f"{edge.center.url}/logout", headers=kept[1])
    assert get(edge, "changes?name=app", kept[1]).status_code == 303


def test_a_login_returns_only_to_our_pages_and_mistakes_get_plain_pages(edge):
    edge.publish({"a": "1"})
    edge.publish({"a": "2"})
    edge.config("purge", "app", 1, "--yes")
    for asked, wanted in {
        "changes?name=a+%26+b&new=2": "changes?name=a+%26+b&new=2",
        "status?name=a\r\nb": "status?name=a%0D%0Ab",
        **dict.fromkeys(["//example.com", "https://example.com/status", "/status", "logout"], "./"),
        **dict.fromkeys(["../status", "status/../../other", "\\\\example.com", ""], "./"),
    }.items():
        assert post_login(edge, params={"next": asked}).headers["location"] == wanted
    assert "not the admin token" in post_login(edge, "x" * 9000).text

    for address, code, message in (
        ("no/such/page", 404, "there is no page at this address"),
        ("status/", 404, "there is no page at this address"),
        ("static/none.css", 404, "there is no page at this address"),
        ("logout", 405, "not one for a browser"),
        ("config/status?name=app", 401, "not one for a browser"),
        ("status", 400, "the address names no config"),
        ("status?name=%00", 400, "printable characters"),
        ("status?name=other", 404, "there is no config named other"),
        ("status?name=app&state=fine", 400, "is one of applied, pending"),
        ("status?name=app&page=-1", 400, "“-1” is not the number of a page"),
        ("status?name=app&before=" + "9" * 30, 400, "is not the number of a version"),
        ("changes?name=app&new=two", 400, "“two” is not the number of a version"),
        ("changes?name=app&new=9", 404, "app has no version 9"),
        ("changes?name=app&old=1", 404, "version 1 of app was purged, so its files are gone"),
        ("status?name=app&page=99&before=1&node=&label=%3D", 200, "Newest versions"),
    ):
        answer = get(edge, address, {"Accept": "text/html,*/*;q=0.8"})
        assert (address, answer.status_code, message in answer.text) == (address, code, True)
        assert answer.headers["content-type"].startswith("text/html")
    assert get(edge, "no/such/page").json()["detail"] == "Not Found"
    assert re.findall(r'"(changes\?.*?)"', get(edge, "status?name=app").text) == [
        "changes?name=app&amp;new=2"
    ]
    assert get(edge, "changes?name=app&old=&new=2").status_code == 200


@pytest.mark.thorough
def test_a_diff_that_is_too_long_for_the_page_says_so(edge):
    edge.publish({"a": "".join(f"{n}\n" for n in range(30_000)), "b": "last"})
    post_login(edge)
    text = get(edge, "changes?name=app").text
    assert (text.count("The rest is too long"), text.count("<span") < 20_000) == (2, True)


def test_a_named_token_sees_only_its_configs(edge):
    for name in ("app", "readable", "hidden"):
        edge.publish({"a": f"s3cret of {name}"}, name=name)
    post_login(edge, new_token(edge, "ci", "--publish", "app", "--read", "readable"))
    assert re.findall(r"status\?name=(\w+)", get(edge, "").text) == ["app", "readable"]
    assert "s3cret of app" in get(edge, "changes?name=app").text
    assert "changes?" in get(edge, "status?name=app").text
    assert "changes?" not in get(edge, "status?name=readable").text
    assert get(edge, "changes?name=readable").status_code == 403
    for view in ("status", "changes"):
        hidden, missing = (get(edge, f"{view}?name={name}") for name in ("hidden", "missing"))
        assert (hidden.status_code, hidden.text) == (403, missing.text)


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        ({}, ["a-edge-1", "Edge-1", "edge-1", "edge-2", "edge-10"]),
        ({"node": "edge-1"}, ["edge-1", "Edge-1", "a-edge-1", "edge-10"]),
        ({"label": "region=eu, tier"}, ["edge-2"]),
        ({"label": "eu", "node": "10"}, ["edge-10"]),
        ({"label": "region=e"}, []),
    ],
)
def test_the_exact_match_comes_first_and_then_natural_order(wanted, names):
    labels = {"edge-2": {"region": "eu", "tier": "gold"}, "edge-10": {"region": "eu"}}
    known = [
        NodeStatus(name, "applied", "applied", 1, 1, False, None, "push", 0, labels.get(name, {}))
        for name in ("Edge-1", "a-edge-1", "edge-1", "edge-10", "edge-2")
    ]
    fleet = Fleet(Status("app", 1, "", 1, 0, None, {"applied": 5}, 0, known, [], []))
    assert [node.node for node in Listing(fleet, Filter(**wanted), 1).rows] == names


@pytest.mark.parametrize(("nodes", "reads"), [(2000, 2), (2001, 1)])
async def test_viewers_share_a_read_and_reuse_that_of_a_large_fleet(nodes, reads, monkeypatch):
    monkeypatch.setattr(status_page, "_REUSE_FACTOR", math.inf)
    shared, read = status_page._SharedReads(int), mock.AsyncMock(return_value=nodes)
    assert await asyncio.gather(*(shared.get("app", read) for _ in range(5))) == [nodes] * 5
    await asyncio.sleep(0.001)  # so that timers which are due have run
    await shared.get("app", read)
    assert read.await_count == reads


@pytest.mark.thorough
def test_finding_nodes_by_keyboard_while_the_page_refreshes(edge, page):
    edge.publish({"a": "1"})
    add_nodes(edge, 190)
    edge.publish({"a": "2"}, "--canary", 30)
    canaries = sorted(canaries_of(edge), key=lambda name: int(name[5:]))
    reject(edge, canaries[:52])
    open_page(page, f"{edge.center.url}/status?name=app")
    names, find = page.locator("#list tbody th"), page.get_by_label("Find a node")

    find.focus()
    page.keyboard.type("edge-17")
    expect(names).to_have_text(["edge-17", *(f"edge-{n}" for n in range(170, 180))])
    page.keyboard.press("Tab")
    page.keyboard.type("region=eu")
    expect(names).to_have_text([f"edge-{n}" for n in range(170, 180, 2)])
    page.reload()
    expect(find).to_have_value("edge-17")
    expect(page.locator("#matches")).to_have_text("5 of 190 nodes match")
    find.fill("")
    page.keyboard.press("Tab")
    for key in ("Backspace", "Tab", "r"):
        page.keyboard.press(key)
    expect(names).to_have_text(canaries[:50])
    page.get_by_role("link", name="Next").press("Enter")
    expect(names).to_have_text(canaries[50:52])
    expect(page.locator("#list tbody tr").first).to_contain_text(
        re.compile(r"1\s+2\s+now.*no", re.S)
    )
    page.get_by_label("State", exact=True).focus()
    for key in ("Home", "Tab", "Space"):
        page.keyboard.press(key)
    expect(page.locator("#matches")).to_have_text("57 of 190 nodes match")
    assert page.url == f"{edge.center.url}/status?name=app&canary=1#list"

    # The row above the selected one leaves the list, and the selected one changes its state.
    names.nth(2).evaluate("cell => getSelection().selectAllChildren(cell)")
    page.get_by_role("link", name="Next").focus()
    place = "[document.activeElement.text, String(getSelection())]"
    assert page.evaluate(place) == ["Next", canaries[2]]
    top = page.locator("#matches").bounding_box()["y"]
    change_nodes(edge, "DELETE FROM onceward_config_nodes", canaries[:1])
    change_nodes(edge, "UPDATE onceward_config_nodes SET online_until = 0", canaries[2:3])
    expect(page.locator("#list tbody tr").nth(1)).to_contain_text("offline")
    expect(page.locator("#list tbody tr").nth(1)).to_contain_text("5 min ago")
    assert page.evaluate(place) == ["Next", canaries[2]]
    assert page.locator("#matches").bounding_box()["y"] == pytest.approx(top, abs=2)


@pytest.mark.thorough
def test_the_line_of_a_node_follows_it(edge, page):
    edge.publish({"a": "1"})
    add_nodes(edge, 1000)
    open_page(page, f"{edge.center.url}/status?name=app")
    page.locator('#grid [data-key="edge-917"]').hover()
    expect(page.locator("#detail")).to_have_text("edge-917: applied, runs 1")
    edge.publish({"a": "2"})  # which also moves another cell under the pointer
    expect(page.locator("#detail")).to_have_text("edge-917: pending, runs 1, due 2")
    reject(edge, ["edge-917"])
    expect(page.locator("#detail")).to_have_text("edge-917: rejected, runs 1, due 2, no")
    change_nodes(edge, "DELETE FROM onceward_config_nodes", ["edge-917"])
    expect(page.locator("#detail")).to_have_text("edge-917 is no longer in the status.")


@pytest.mark.thorough
def test_fifty_thousand_nodes_make_a_small_page(edge, page):
    edge.publish({"a": "1"})
    add_nodes(edge, 50_000)
    open_page(page, f"{edge.center.url}/status?name=app")
    expect(page.locator("#count-applied")).to_have_text("50,000")
    assert page.locator("*").count() < 1000
    page.get_by_label("Find a node").fill("edge-4999")
    expect(page.locator("#grid .cell")).to_have_count(11)
    expect(page.locator("#list tbody th").first).to_have_text("edge-4999")
    page.get_by_label("Find a node").fill("edge-17")
    expect(page.locator("#grid .cell")).to_have_count(1111)
    expect(page.get_by_label("Find a node")).to_be_in_viewport()


@pytest.mark.thorough
def test_a_slow_answer_makes_the_page_ask_less_often(edge, page):
    edge.publish({"a": "1"})
    page.clock.install()
    open_page(page, f"{edge.center.url}/status?name=app")
    held = []
    page.route("**/status?*", lambda route: held.append(route))
    page.evaluate(
        """() => { const usual = refreshIn; window.pauses = [];
        refreshIn = (pause) => { pauses.push(pause); usual(pause) } }"""
    )
    until(lambda: page.evaluate("pauses.length = 0, true") and held)
    page.clock.fast_forward(3000)
    held[0].continue_()
    assert until(lambda: page.evaluate("pauses"))[0] >= 12_000


@pytest.mark.thorough
def test_a_rollout_is_shown_stage_by_stage_and_its_failure_fits_a_phone(edge, page):
    page.set_viewport_size({"width": 360, "height": 640})
    edge.publish({"a": "1"})
    add_nodes(edge, 40)
    edge.publish({"a": "2"}, "--stages", "10,50,100", "--bake", 600, "--where", "region=eu")
    open_page(page, f"{edge.center.url}/status?name=app")
    stages = page.locator("#stages li")
    expect(stages).to_have_text(["10% applied on 0 of 2", "50% to come", "100% to come"])
    expect(page.locator("#due tbody tr")).to_have_text(
        ["2 canaries with region=eu 2 pending", "1 all other nodes 38 applied"]
    )
    ran = f"UPDATE onceward_config_nodes SET ack_version = 2, ack_hash = '{edge.status()['hash']}'"
    change_nodes(edge, ran, canaries_of(edge))
    expect(stages.first).to_contain_text(re.compile(r"baking, 9 min \d+ s left"))
    with contextlib.closing(sqlite3.connect(edge.database, PATIENCE)) as db, db:
        earlier = "json_set(plan, '$.stages.since', json_extract(plan, '$.stages.since') - 9999)"
        db.execute(f"UPDATE onceward_configs SET plan = {earlier}")
    edge.center.stop(), edge.center.start()  # so that it reads the row again
    expect(stages).to_have_text(["10% done", "50% applied on 2 of 10", "100% to come"])
    change_nodes(edge, f"{ran}, health = 'failing'", canaries_of(edge)[:1])
    expect(stages).to_have_text(["10% done", "50% rolled back", "100% not reached"])

    def check_phone(words, count):
        for address in ("status?name=app", ""):
            page.goto(f"{edge.center.url}/{address}")
            expect(page.locator(".notice.bad")).to_contain_text(words)
            expect(page.locator(".notice.bad")).to_be_in_viewport(ratio=1)
            expect(page.get_by_text(count).first).to_be_in_viewport(ratio=1)
            assert page.evaluate("document.documentElement.scrollWidth") == 360

    edge.socket("sick" * 40).exchange(
        version=1, hash=edge.http("GET", "/config").json()["hash"], health="failing", heartbeat=True
    )
    check_phone(
        re.compile(r"rolled back in stage 2 of 3: edge-\d+ failed the health"), "1 unhealthy"
    )
    edge.publish({"a": "3"}, "--canary", 10, "--where", "region=us")
    reject(edge, canaries_of(edge), "x" * 2000)
    check_phone("has halted", "2 rejected")
    page.get_by_role("link", name="app").click()
    page.get_by_role("heading", name="History").scroll_into_view_if_needed()
    edge.center.stop()
    expect(page.locator("#stale")).to_be_in_viewport(ratio=1)
    assert page.evaluate("scrollY") > 640


@pytest.mark.thorough
def test_an_open_page_goes_to_the_login_when_its_session_ends(edge, page):
    edge.publish({"a": "1"})
    token = new_token(edge, "ci", "--publish", "app")
    address = f"{edge.center.url}/status?name=app&node=x#history"
    open_page(page, address, token)
    with contextlib.closing(sqlite3.connect(edge.database, PATIENCE)) as db, db:
        db.execute("UPDATE onceward_config_sessions SET expires_at = 1")
    log_in(page, token)
    expect(page).to_have_url(address)
    page.get_by_role("link", name="Changes").click()
    expect(page.locator("pre")).to_be_visible()
    edge.config("token", "revoke", "ci")
    log_in(page, token)
    expect(page.get_by_role("alert")).to_contain_text("not the admin token")


@pytest.mark.thorough
def test_login_and_logout_say_so_when_the_store_is_down(bare_edge, new_store, relayed):
    relay, store = relayed(new_store("postgresql"))
    (edge := bare_edge).start_center(store)
    post_login(edge)
    relay.go_down()
    for answer, words in (
        (edge.client.post(f"{edge.center.url}/logout"), "you are still logged in"),
        (post_login(edge), "You are not logged in"),
        (get(edge, ""), "Error"),
    ):
        assert (answer.status_code, words in answer.text) == (503, True)
        assert "cannot reach its store" in answer.text
    relay.come_up()
    until(lambda: get(edge, "").status_code == 200)
    assert edge.client.post(f"{edge.center.url}/logout").status_code == 303


@pytest.mark.thorough
def test_on_two_replicas_behind_tls_and_a_path_prefix(bare_edge, new_store, nginx, stack):
    edge, store = bare_edge, new_store("postgresql")
    centers = [edge.start_center(store) for _ in range(2)]
    url, pem = in_front_of(edge, nginx, centers)
    page = chromium.new_page(stack, 1200, 900, args=[*OPTIONS, trust_in(pem)])
    asked, flags = [], {f"flag_{n:03}": {"on": True} for n in range(450)}
    page.on("request", lambda request: asked.append(request.url))
    for number, center in enumerate(centers):
        edge.in_memory(f"n{number}", center.url)
    edge.publish({"flags.json": json.dumps(flags)})
    edge.publish({"flags.json": json.dumps(flags | {"flag_300": {"on": False}})})

    open_page(page, f"{url}/changes?name=app&new=2")
    expect(page.locator("mark")).to_have_text(["true", "false"])
    (cookie,) = page.context.cookies()
    assert (cookie["path"], cookie["secure"]) == ("/onceward", True)
    kept = {"Cookie": f"{cookie['name']}={cookie['value']}", "Host": url.split("/")[2]}

    def codes():
        diffs = (f"{center.url}/changes?name=app" for center in centers)
        return [edge.client.get(each, headers=kept).status_code for each in diffs]

    assert codes() == [200, 200]
    page.goto(f"{url}/status/no/such")
    expect(page.locator("#error")).to_have_css("border-left-width", "4px")
    page.get_by_role("link", name="All configs").click()
    page.get_by_role("link", name="app").click()
    expect(page.locator("#count-applied")).to_have_text("2")
    centers[1].kill()
    edge.publish({"flags.json": "{}"})
    expect(page.locator("h1")).to_have_text("app version 3")
    centers[1].start()
    page.get_by_role("button", name="Log out").click()
    expect(page).to_have_url(f"{url}/login")
    assert (codes(), page.context.cookies()) == ([303, 303], [])
    assert [each for each in asked if not each.startswith(f"{url}/")] == []


@pytest.mark.thorough
def test_a_thousand_nodes_fit_on_one_screen(edge, page, monkeypatch):
    """With $SCREENSHOT, this also makes the picture in the docs."""
    allow_many_sockets()
    monkeypatch.setenv("LOGNAME", "deploy")
    monkeypatch.setattr("socket.gethostname", lambda: "ci")
    names = [f"edge-{number:04}" for number in range(1000)]

    def fleet(nodes):
        return edge.stack.enter_context(processes.child(run_agents, edge.center.url, NODE, nodes))

    lost = names[::83]
    fleets = fleet(lost), fleet([name for name in names if name not in lost])
    edge.publish({"limits.json": '{"rate": 100}'}, "-m", "First limits")
    edge.publish({"limits.json": '{"rate": 200}'}, "-m", "Raise the rate for the sale")
    until(lambda: edge.status()["counts"]["applied"] == 1000)
    fleets[0].kill()
    until(lambda: edge.status()["counts"]["offline"] == len(lost))
    edge.publish({"limits.json": '{"rate": -1}'}, "--canary", 2, "-m", "No limit")
    page.goto(f"{edge.center.url}/login")
    log_in(page, ADMIN)
    page.get_by_role("link", name="app").click()
    expect(page.locator("#count-rejected")).to_have_text("20")
    grid, cell = (page.locator(what).last.bounding_box() for what in ("#grid", "#grid .cell"))
    assert page.locator("#grid .cell").count() == 1000
    assert (grid["y"] + grid["height"] < 900, cell["width"] >= 12) == (True, True)
    if path := os.environ.get("SCREENSHOT"):
        page.set_viewport_size({"width": 1200, "height": 1030})
        page.screenshot(path=path)
