site_name: chunkflow
site_description: Convert HDF5 to Zarr, and train from it inside a memory budget.
site_dir: build/site
use_directory_urls: false  # so that the site can be read from a disk
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [README.md, CONTRIBUTING.md, chunkflow, examples]

nav:
  - Start:
      - Overview: index.md
      - coming-from-h5py.md
      - examples.md
  - How-to:
      - converting.md
      - joining.md
      - verifying.md
      - loading.md
      - training.md
      - dask.md
      - volumes.md
      - cells.md
      - weather.md
      - episodes.md
      - pytorch.md
      - trainers.md
      - tensorflow-and-jax.md
      - writing.md
      - objects.md
      - clusters.md
      - remote.md
      - contributing.md
  - Explanation:
      - memory.md
      - performance.md
      - architecture.md
  - Reference:
      - api.md
      - reference.md
      - command-line.md
      - format.md
      - limits.md
      - Licence: licence.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            inherited_members: [epoch, set_epoch, state_dict, load_state_dict]
            docstring_section_style: list
            filters: ["!^_"]
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false
