"""Adds the changelog, which lies outside docs/, to the site that MkDocs builds."""

from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    text = Path(__file__).parents[1].joinpath("CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "changelog.md", content=text.replace("](docs/", "](")))
    return files
