"""Takes a picture of a report: `python scripts/screenshot_report.py RUN_DIR/report.html docs/report.png`.

Needs playwright, and Chromium on PATH.
"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--page", default="", help="what follows # in the page's address, such as view=problems")
    parser.add_argument("--height", type=int, default=860)
    parser.add_argument("--dark", action="store_true")
    args = parser.parse_args()
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium or not args.report.is_file():
        parser.error(f"{args.report} is not a file" if chromium else "chromium is not on PATH")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=OFFLINE) as browser:
        page = browser.new_page(
            viewport={"width": 1320, "height": args.height},
            device_scale_factor=1.5,
            color_scheme="dark" if args.dark else "light",
        )
        page.goto(f"{args.report.resolve().as_uri()}#{args.page}")
        page.wait_for_selector("#tabs a")
        page.screenshot(path=args.picture)


if __name__ == "__main__":
    main()
