site_name: jaxops
site_dir: build/site
strict: true
hooks: [docs/site_hooks.py]
watch: [jaxops, README.md, CHANGELOG.md, CONTRIBUTING.md]
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Home: index.md
  - Guide:
      - training.md
      - layers.md
      - checkpoints.md
      - pretrained.md
      - adapting.md
      - recipes.md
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
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: ["docs/site_hooks.py:FenceExamples"]
            filters: ["!^_", "^__call__$"]
            merge_init_into_class: true
            inherited_members: true
            members_order: source
            heading_level: 2
            show_root_toc_entry: false
            show_if_no_docstring: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            docstring_options: { warn_missing_types: false }
