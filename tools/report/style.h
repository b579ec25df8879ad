#pragma once

namespace rondo::report {

constexpr const char* kStyle = R"css(
:root { color-scheme: light dark; --page: #fff; --card: #f6f7f9; --ink: #1b1f24; --faint: #59636e; --grid: #d8dde3; --mark: #fff3c4;
  --c0: #0072b2; --c1: #d55e00; --c2: #009e73; --c3: #b3559b; --c4: #b58900; --c5: #6a4fd0; --c6: #2a9db8; --c7: #6e7781 }
@media (prefers-color-scheme: dark) {
  :root { --page: #12151a; --card: #1b2027; --ink: #e6e9ed; --faint: #9aa4af; --grid: #333b45; --mark: #3d3414;
    --c0: #56b4e9; --c1: #f58b4c; --c2: #2fc79b; --c3: #e094c6; --c4: #e6c84a; --c5: #a594f9; --c6: #7fe0e6; --c7: #9aa4af } }
.c0 { color: var(--c0) } .c1 { color: var(--c1) } .c2 { color: var(--c2) } .c3 { color: var(--c3) }
.c4 { color: var(--c4) } .c5 { color: var(--c5) } .c6 { color: var(--c6) } .c7 { color: var(--c7) }
body { max-width: 72rem; margin: 2rem auto; padding: 0 1rem; background: var(--page); color: var(--ink); font: 15px/1.5 system-ui, sans-serif }
h1 { font-size: 1.6rem } h2 { font-size: 1.2rem; margin-top: 2rem } h3 { font-size: 1rem }
h1, h3, td { overflow-wrap: anywhere }
code { background: var(--card); padding: .1em .3em; border-radius: 4px; white-space: nowrap }
i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; border-radius: 2px; background: currentColor }
.table, .wide { overflow-x: auto } .wide svg { min-width: 50rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .8rem; border-bottom: 1px solid var(--grid); text-align: left; vertical-align: top }
td { min-width: 6rem } th[scope=row] { color: var(--faint); font-weight: normal } .differs { background: var(--mark) }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(21rem, 100%), 1fr)); gap: 1rem }
figure { margin: 0; padding: .7rem; border-radius: 8px; background: var(--card) } figcaption { font-weight: 600 }
.legend { margin: .4rem 0; color: var(--faint) } .legend span { margin-right: .8em; white-space: nowrap }
svg { display: block; width: 100% } svg text { fill: var(--faint); font-size: 12px } .grid { stroke: var(--grid) }
polyline { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round } .dashed polyline { stroke-dasharray: 5 3 }
polygon { opacity: .18 } polygon, circle, rect { fill: currentColor }
)css";

}  // namespace rondo::report
