site_name: dmlstats
site_description: Statistics and scikit-learn-style models for data too big for one process
site_dir: build/site
strict: true
# So that the site also works when it is opened from disk.
use_directory_urls: false
hooks: [docs/hooks.py]
extra_css: [style.css]
exclude_docs: |
  /hooks.py
  __pycache__/
not_in_nav: /credits/

theme:
  name: material
  font: false # Web fonts would be fetched from another site.
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: numpy
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: false
            separate_signature: true
            show_if_no_docstring: true
            show_source: false

# docs/hooks.py adds the API reference.
nav:
  - Start:
      - Home: index.md
      - Getting started: getting-started.md
      - Passing data: data.md
      - Coming from other libraries: migration.md
  - Scaling up:
      - Bigger than memory: bigger-than-memory.md
      - Polars, Arrow and DuckDB: queries.md
      - Clusters: clusters.md
      - GPUs: gpu.md
      - Sparse data: sparse.md
      - Wide data: wide.md
  - Statistics:
      - Quantiles: quantiles.md
      - Groups and tests: groups.md
      - Rank statistics: ranks.md
      - Plots: plots.md
      - Data sets: datasets.md
  - Models:
      - Estimators: estimators.md
      - Linear models: linear-models.md
      - Generalized linear models: glms.md
      - Inference: inference.md
      - Fixed effects: fixed-effects.md
      - Classifiers: classifiers.md
      - Gradient boosting: trees.md
      - Forests and explanations: forests.md
      - K-means: clustering.md
      - Gaussian mixtures: mixtures.md
      - DBSCAN: dbscan.md
      - Neighbors: neighbors.md
      - Pipelines: pipelines.md
      - Text: text.md
      - Feature engineering: features.md
      - Formulas: formulas.md
      - Metrics: metrics.md
      - Model selection: model-selection.md
      - Calibration and inspection: inspection.md
  - What to expect:
      - Accuracy: accuracy.md
      - Performance: performance.md
      - The first call: first-call.md
      - Limits: limits.md
  - Extending:
      - Your own algorithms: opg.md
      - Collectives: collectives.md
      - Devices: devices.md
      - Architecture: architecture.md
