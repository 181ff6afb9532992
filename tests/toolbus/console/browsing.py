"""Using a page as a person does, and checking that everyone can."""

PHONE = {"width": 390, "height": 800}
MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"

# Each text whose contrast with what lies behind it is below 4.5:1, by WCAG's formula.
_FAINT_TEXT = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const luminance = (layers) => {
        for (const colour of ["white", ...layers]) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data]
            .map((v) => v / 255).map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b;
    };
    const behind = (node) => (node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : []);
    return [...document.body.querySelectorAll(":not(svg *)")].flatMap((node) => {
        const hasText = [...node.childNodes].some((each) => each.nodeType === Node.TEXT_NODE && each.data.trim());
        if (!hasText && !node.matches("input[placeholder]")) return [];
        const layers = behind(node), colour = getComputedStyle(node, hasText ? null : "::placeholder").color;
        const [dark, light] = [luminance(layers), luminance([...layers, colour])].sort((a, b) => a - b);
        const ratio = (light + 0.05) / (dark + 0.05);
        return ratio < 4.5 ? [`${ratio.toFixed(2)}: ${node.outerHTML.slice(0, 80)}`] : [];
    });
}"""

# What reaches past the screen's edge, or has to be scrolled sideways.
_TOO_WIDE = """() => [document.documentElement, ...document.querySelectorAll(".card, pre")]
    .filter((node) => node.scrollWidth > node.clientWidth + 1).map((node) => node.outerHTML.slice(0, 80))"""

# Each control that has no name, is out of the order of Tab, or does not show that it has the focus.
_UNUSABLE_CONTROLS = """() => [...document.querySelectorAll("a, button, input, select, textarea, summary")]
    .filter((node) => node.checkVisibility())
    .filter((node) => {
        node.focus({ preventScroll: true, focusVisible: true });
        const name = node.labels?.[0]?.innerText || node.ariaLabel || node.innerText;
        const shown = document.activeElement === node && getComputedStyle(node).outlineStyle !== "none";
        return !(name.trim() && node.tabIndex === 0 && shown);
    }).map((node) => node.outerHTML.slice(0, 80))"""


async def faults_of(page):
    """What keeps someone from using the page on a phone, with weak sight, or by keyboard."""
    await page.keyboard.press("Tab")
    faults = await page.evaluate(_TOO_WIDE) + await page.evaluate(_UNUSABLE_CONTROLS)
    for scheme in ("dark", "light"):
        await page.emulate_media(color_scheme=scheme)
        faults += await page.evaluate(_FAINT_TEXT)
    return faults


async def tab_to(page, text):
    """Press Tab until the control with this text or label has the focus."""
    for _ in range(60):
        await page.keyboard.press("Tab")
        name = await page.evaluate("(document.activeElement.labels?.[0] ?? document.activeElement).innerText")
        if name.split("\n")[0].strip() == text:
            return
    raise AssertionError(f"The keyboard does not reach {text}.")


async def press(scope, name):
    """Click a button, without sitting out the moment in which a new one takes no click."""
    button = scope.get_by_role("button", name=name, exact=True)
    await button.evaluate("button => button.getAnimations().forEach(each => each.finish())")
    await button.click()
