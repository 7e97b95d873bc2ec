site_name: marl_wrappers
theme: readthedocs
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - guide.md
      - environments.md
      - contract.md
  - Topics:
      - wrappers.md
      - loops.md
      - vector.md
      - batched.md
      - jax.md
      - text.md
      - rollouts.md
      - ray.md
      - datasets.md
      - cli.md
      - experiments.md
      - learners.md
      - exports.md
      - search.md
      - conformance.md
      - mava.md
  - Reference:
      - api.md
      - benchmarks.md
      - limits.md
      - formats.md
      - CHANGELOG.md
      - architecture.md
