site_name: prunelab
strict: true
theme: readthedocs
hooks: [docs/site_hooks.py]
exclude_docs: "*.py"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc:
      # As GitHub names its anchors, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            preload_modules: [main, runners, strategies, utilities]
            extensions: ["docs/site_hooks.py:FencedExamples"]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            show_source: false
            separate_signature: true
            docstring_section_style: list
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - How to:
      - installation.md
      - compress.md
      - python.md
      - text.md
      - own_model.md
      - speed.md
      - export.md
      - sweeps.md
      - plugins.md
      - reproducing.md
  - Methods:
      - methods.md
      - one_shot.md
      - quantization.md
      - search.md
      - representation.md
  - results.md
  - Reference:
      - api.md
      - settings.md
      - training.md
      - runs.md
      - development.md
