"""`make reference` writes the generated pages, and `make lint` checks that they are current."""

import argparse
import sys
from pathlib import Path

from docs.generate import commands, python_api, schema, settings

ROOT = Path(__file__).parents[2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", type=Path, help="the schema's descriptors, with their comments")
    parser.add_argument("--check", action="store_true", help="write nothing; fail on a stale page")
    arguments = parser.parse_args()
    pages = {
        "api.md": ("docstrings", python_api.page(ROOT)),
        "commands.md": ("the commands' help", commands.page()),
        "settings.md": ("the settings' help", settings.page()),
        "schema.md": ("the .proto files", schema.page(arguments.image.read_bytes())),
    }
    stale = []
    for name, (source, blocks) in pages.items():
        path = ROOT / "docs/reference" / name
        warning = f"<!-- Generated from {source}. Edit the source, and run `make reference`. -->"
        text = "\n\n".join(filter(None, [warning, *blocks])) + "\n"
        if not path.exists() or path.read_text() != text:
            stale.append(name)
            if not arguments.check:
                path.write_text(text)
    if stale and arguments.check:
        sys.exit(f"Stale in docs/reference: {', '.join(stale)}. Run 'make reference'.")


if __name__ == "__main__":
    main()
