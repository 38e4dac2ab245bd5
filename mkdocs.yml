site_name: jaxrec
site_dir: build/site
use_directory_urls: false  # The pages also open from disk, without a server.
exclude_docs: |
  /site/*
  !/site/style.css

theme:
  name: readthedocs
  highlightjs: false  # It would load from a CDN. Pygments highlights at build time instead.
  navigation_depth: 2
extra_css: [site/style.css]
hooks: [docs/site/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Parse the source, and never import JAX.
            docstring_style: google
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Getting started:
      - guide.md
      - migrating.md
  - Data:
      - data.md
      - cleaning.md
      - side-information.md
      - datasets.md
  - Training and evaluation:
      - training.md
      - evaluation.md
      - comparing.md
      - scale.md
  - Serving:
      - recommending.md
      - export.md
  - Models:
      - models.md
      - sequence-models.md
      - whole-data-models.md
      - pairwise-models.md
      - rating-models.md
      - neighbourhood-models.md
      - ensembles.md
      - options.md
  - Python API:
      - api/core.md
      - api/models.md
      - api/extending.md
  - Results:
      - performance.md
      - reproduction.md
  - Development:
      - architecture.md
      - kernels.md
      - adding-a-model.md
      - CONTRIBUTING.md
      - CHANGELOG.md
