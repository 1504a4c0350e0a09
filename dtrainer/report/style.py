"""The report's style sheet."""

CSS = """
body { font: 14px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 1400px;
       margin: 0 auto; padding: 8px 24px 48px; }
h1, figcaption { overflow-wrap: anywhere; }
h2 { margin: 32px 0 8px; font-size: 18px; }
p, small, th { color: #666; font-weight: normal; }
.table { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 3px 20px 3px 0; text-align: left; vertical-align: top; border-bottom: 1px solid #eee;
         max-width: 40em; overflow-wrap: break-word; }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(380px, 100%), 1fr)); gap: 16px; }
figure { margin: 0; padding: 10px 12px; border: 1px solid #e2e2e2; border-radius: 6px; min-width: 0; }
figure svg { width: 100%; height: auto; }
figure table { width: 100%; font-size: 12px; }
.images { display: flex; flex-wrap: wrap; gap: 8px; align-items: flex-start; }
figure img { width: 140px; height: 140px; object-fit: contain; cursor: zoom-in; }
figure img:focus { width: min(640px, 80vw); height: auto; image-rendering: pixelated; cursor: default; }
.unbroken, .winner, .setting { white-space: nowrap; }
.setting { display: block; max-width: 16em; overflow: hidden; text-overflow: ellipsis; }
tr:has(.winner) { background: #eef8f0; }
.winner span { color: #fff; background: #2e7d4f; border-radius: 3px; padding: 1px 5px; font-size: 11px; }
figure pre { white-space: pre-wrap; overflow-wrap: anywhere; max-height: 400px; overflow-y: auto; }
figcaption { font-weight: 600; }
.swatch { display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 2px; }
.bar { display: flex; width: 320px; height: 18px; }
summary { cursor: pointer; margin-top: 12px; }
"""
