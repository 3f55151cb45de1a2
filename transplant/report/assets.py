"""The style sheet of the HTML page, and its one script, which sorts a table when a heading is clicked."""

STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --faint: #5d6879; --line: #dde2ea; --paper: #fff; --panel: #f5f7fa;
  --good: #17703c; --bad: #b8232c; --wash: #fdeceb; --plot: #2a62c4; --warning: #8a5a00; }
@media (prefers-color-scheme: dark) {
  :root { --ink: #e4e8ef; --faint: #9aa5b5; --line: #333b48; --paper: #14181f; --panel: #1d232d;
    --good: #5fd08c; --bad: #ff8585; --wash: #3a1f23; --plot: #79a8ff; --warning: #f0bf5a; } }
body { max-width: 1180px; margin: 0 auto; padding: 28px 24px 64px; background: var(--paper); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; }
header { padding: 16px 20px; border-left: 6px solid var(--good); border-radius: 6px; background: var(--panel); }
header.failed { border-color: var(--bad); background: var(--wash); }
h1 { margin: 0; font-size: 26px; color: var(--good); }
.failed h1, .failed .result { color: var(--bad); }
h2 { margin: 34px 0 4px; font-size: 18px; }
h3 { margin: 14px 0 0; font-size: 15px; }
p, ul { margin: 6px 0; }
p, li, h3 { overflow-wrap: anywhere; }
li.warning { color: var(--warning); }
.hint, figcaption, small { color: var(--faint); font-size: 13px; }
pre { margin: 8px 0; padding: 10px 14px; border-radius: 6px; background: var(--panel); white-space: pre-wrap;
  overflow-wrap: anywhere; }
.scrolling { margin: 10px 0; max-height: 720px; overflow: auto; scrollbar-gutter: stable;
  border: 1px solid var(--line); border-radius: 6px; }
table { width: 100%; border-collapse: collapse; font-size: 13px; }
th { position: sticky; top: 0; padding: 0; background: var(--panel); }
th button { width: 100%; padding: 7px 10px; border: 0; background: none; color: inherit; font: inherit;
  text-align: left; white-space: nowrap; cursor: pointer; }
th[aria-sort=ascending] button::after { content: " \\25B2"; }
th[aria-sort=descending] button::after { content: " \\25BC"; }
td { padding: 5px 10px; border-top: 1px solid var(--line); vertical-align: top; }
#layers td:not(.number) { min-width: 130px; overflow-wrap: anywhere; }
td small { display: block; font-size: 12px; }
.number { white-space: nowrap; font-variant-numeric: tabular-nums; }
.result { color: var(--good); font-weight: 600; }
tr { scroll-margin-top: 40px; }
tr.failed { background: var(--wash); }
tr:target { outline: 2px solid var(--plot); outline-offset: -2px; }
svg { width: 100%; margin-top: 8px; }
svg text { fill: var(--faint); font-size: 12px; }
.grid { stroke: var(--line); }
.limit { stroke: var(--bad); stroke-dasharray: 6 4; }
polyline { fill: none; stroke: var(--plot); opacity: .55; }
circle { fill: var(--plot); }
circle.over { fill: var(--bad); }
circle.culprit { fill: var(--paper); stroke: var(--bad); stroke-width: 3; }
.images { display: grid; grid-template-columns: repeat(3, 1fr); gap: 14px; }
figure { margin: 0; }
img { width: 100%; max-height: 380px; object-fit: contain; object-position: left; image-rendering: pixelated; }
"""

SCRIPT = """
for (const heading of document.querySelectorAll("th")) heading.addEventListener("click", () => {
  const body = heading.closest("table").tBodies[0], sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const text = new Intl.Collator(undefined, {numeric: true});
  const order = (a, b) => "key" in a.dataset ? a.dataset.key - b.dataset.key || 0
    : text.compare(a.textContent, b.textContent);
  body.append(...[...body.rows].sort((a, b) => sign * order(a.cells[heading.cellIndex], b.cells[heading.cellIndex])));
});
"""
