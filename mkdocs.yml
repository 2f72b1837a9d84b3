site_name: npujax
site_dir: build/site
use_directory_urls: false  # so that the built pages also open as plain files
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  *.py
  __pycache__/
hooks:
  - docs/site_hooks.py

theme:
  name: material
  font: false  # the theme would load its fonts from another host
  features: [navigation.footer, navigation.sections]
extra_css: [site.css]

markdown_extensions:
  - tables
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that code hosts give to headings, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - How-to guides:
      - launches.md
      - checker.md
      - debugging.md
      - graphs.md
      - goldens.md
      - explanations.md
      - sweeps.md
      - Use jit, vmap and grad: research.md
      - schedulers.md
  - Reference:
      - glossary.md
      - commands.md
      - api.md
      - options.md
      - diagnostics.md
      - pypto.md
      - vf.md
      - cube.md
      - mixed.md
      - ops.md
      - reference.md
      - numerics.md
      - verdicts.md
      - fusion.md
      - compiled.md
      - tables.md
      - formats.md
      - limits.md
      - speed.md
  - The project:
      - architecture.md
      - conformance.md
      - changelog.md
