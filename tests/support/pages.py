"""Reading and driving a report in a browser."""


async def figures(page):
    return await page.locator(".tile b").all_inner_texts()


async def column(page, number):
    return await page.locator(f"tbody td:nth-child({number})").all_inner_texts()


async def follow(page, link, heading):
    await page.get_by_role("link", name=link).first.click()
    await page.get_by_role("heading", name=heading).first.wait_for()
