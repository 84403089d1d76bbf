import shutil

import pytest

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
async def browser():
    api = pytest.importorskip("playwright.async_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    async with api.async_playwright() as playwright:
        launched = await playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        yield launched
        await launched.close()


@pytest.fixture
def width():
    return 1280


@pytest.fixture
async def visit(browser, width):
    """Opens a report. The test fails on any script error, and on any request for something else."""
    page = await browser.new_page(offline=True, viewport={"width": width, "height": 800})
    trouble = []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))

    async def open_report(path, fragment=""):
        await page.goto("about:blank")
        await page.goto(f"{path.as_uri()}#{fragment}")
        await page.wait_for_selector("#tabs a")
        return page

    yield open_report
    await page.close()
    assert trouble == []
