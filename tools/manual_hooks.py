"""MkDocs hooks: pages for the public headers and the examples, and a check of the manual's code."""

import re
from pathlib import Path
from typing import Any

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parent.parent
EXAMPLES = sorted(file for file in (ROOT / "tools/examples").iterdir() if file.is_file())
FOLDERS = ("core", "kernels", "optim", "runtime", "models", "tools")
TYPE = re.compile(r"^(?:typedef )?(?:class|struct|enum class|enum) (\w+)[^;\n]*\{", re.MULTILINE)


def public_headers(folder: str) -> list[str]:
    listed = re.findall(r"PUBLIC_HEADERS([^)]*)", (ROOT / folder / "CMakeLists.txt").read_text())
    return [f"{folder}/{name}" for name in listed[0].split()]


def reference_of(header: str) -> str:
    """Comments at the margin become prose between the declarations, and types get headings."""
    text = re.sub(
        r"^(#pragma|#include|namespace .*\{$|(class|struct) \w+;$|\}  // namespace).*\n",
        "",
        (ROOT / header).read_text(),
        flags=re.MULTILINE,
    )
    parts = [f"# {Path(header).name}", f'```cpp\n#include "rondo/{header}"\n```']
    # Each piece is a comment, and the code up to the next comment or paragraph at the margin.
    for piece in re.split(r"\n\n(?=[^\s}])|(?<=[;}])\n(?=///)", text.strip()):
        lines = piece.strip("\n").splitlines()
        comment = []
        while lines and lines[0].startswith("//"):
            comment.append(re.sub(r"^///? ?", "", lines.pop(0)))
        code = "\n".join(lines)
        parts += [f"## {name}" for name in TYPE.findall(code)[:1]]
        prose = "\n".join(comment)
        parts.append(
            re.sub(
                r"(`[^`]*`|^    .*$)|[<*]",
                lambda m: m[1] or f"&#{ord(m[0])};",
                prose,
                flags=re.MULTILINE,
            )
        )
        if code:
            parts.append(f"```cpp\n{code}\n```")
    return "\n\n".join(parts)


def on_config(config: Any) -> None:
    sections = [{f: [f"api/{header}.md" for header in public_headers(f)]} for f in FOLDERS]
    config.nav.append({"API reference": sections})


def on_files(files: Any, config: Any) -> None:
    for header in (header for folder in FOLDERS for header in public_headers(folder)):
        files.append(File.generated(config, f"api/{header}.md", content=reference_of(header)))
    for example in EXAMPLES:
        language = "python" if example.suffix == ".py" else "cpp"
        content = f"# {example.name}\n\n```{language}\n{example.read_text()}```"
        files.append(File.generated(config, f"examples/{example.name}.md", content=content))


def bare(code: str) -> str:
    """Without what clang-format may move."""
    return re.sub(r"\s+", "", re.sub(r"//.*", "", code))


def check_code(markdown: str, page: str) -> None:
    examples = [bare(example.read_text()) for example in EXAMPLES]
    for block in re.findall(r"^```(?:cpp|c)\n(.*?)^```", markdown, re.MULTILINE | re.DOTALL):
        for part in re.split(r"^(#include .*)", block, flags=re.MULTILINE):
            if not any(bare(part) in example for example in examples):
                raise PluginError(f"{page} has code that is in no file of tools/examples:\n{part}")


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if not page.file.generated_by:
        check_code(markdown, page.file.src_uri)
    return re.sub(r"\(\.\./tools/examples/([\w.]+)\)", r"(examples/\1.md)", markdown)
