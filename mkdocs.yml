site_name: jaxops
site_dir: build/site
strict: true
hooks: [docs/site_hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Home: index.md
  - Guide:
      - training.md
      - layers.md
      - losses.md
      - attention.md
      - checkpoints.md
      - pretrained.md
      - adapting.md
      - recipes.md
      - int8.md
      - export.md
      - kernels.md
      - extending.md
      - libraries.md
  - Reference:
      - reference.md
      - reference_nn.md
      - gradients.md
      - compatibility.md
      - upstream.md
      - changelog.md
  - Measurements:
      - numerics.md
      - performance.md
      - timings.md
      - cpu.md
  - Internals:
      - architecture.md
      - folding.md
      - contributing.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 2
      # GitHub's anchors, so that one link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
