"""A headless Chromium, and a model that is slow enough to watch."""

import shutil
import time
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from support.agent import agent_model
from support.wire import PATIENCE_S

FOREIGN_HOST = "rebound.test"
# Chromium finds only this machine, under its address and under one made-up name.
_FLAGS = [
    f"--host-resolver-rules=MAP {FOREIGN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
]


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=1000 * PATIENCE_S)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_FLAGS)


@contextmanager
def watched_page(browser, **options):
    """Fails if a script throws, the content security policy blocks anything, or a dialog opens."""
    faults = []
    with browser.new_context(**options) as context:
        context.set_default_timeout(1000 * PATIENCE_S)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("console", lambda line: faults.append(line.text) if "Content Security" in line.text else None)
        yield page
    assert faults == []


def gated_model(startup):
    """The scripted agent. While the file `hold` exists, it stops in the middle of an answer that counts."""
    model, pieces = agent_model(startup), startup.checkpoint.vocabulary.pieces
    script, hold = model.script, startup.settings.data_dir / "hold"

    def held_script(tokens):
        while hold.exists() and b"".join(pieces[token] for token in tokens[-8:]).endswith(b"two"):
            time.sleep(0.02)
        return script(tokens)

    model.script = held_script
    return model
