# './nox -s docs' copies the manual, the README and the files that they link to into docs_dir, and builds the site
# with Zensical.
site_name: torchderby
docs_dir: .nox/manual-source
site_dir: .nox/manual
use_directory_urls: false
validation:
  invalid_links: true
  invalid_link_anchors: true
theme:
  font: false  # or each page would fetch fonts from Google
  features: [navigation.sections, navigation.footer, content.code.copy]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences
nav:
  - Home: README.md
  - Tutorial: docs/tutorial.md
  - How it works: docs/method.md
  - How to:
      - docs/how-to/own-model.md
      - docs/how-to/retrieval.md
      - docs/how-to/speech.md
      - docs/how-to/training.md
      - docs/how-to/generation.md
      - docs/how-to/accuracy.md
      - docs/how-to/onnx-file.md
      - docs/how-to/precision.md
      - docs/how-to/sweeps.md
      - docs/how-to/deploy.md
      - docs/how-to/explain.md
      - docs/how-to/partial.md
      - docs/how-to/figures.md
      - docs/how-to/regressions.md
      - docs/how-to/publish.md
      - docs/how-to/versions.md
      - docs/how-to/suites.md
      - docs/how-to/gpu.md
      - docs/how-to/cluster.md
  - Reference:
      - docs/reference/commands.md
      - docs/reference/python.md
      - docs/reference/row.md
      - docs/reference/files.md
      - docs/reference/models.md
      - docs/reference/hugging-face.md
      - docs/reference/data.md
      - docs/reference/backends.md
      - docs/reference/recipes.md
      - docs/reference/tvm.md
      - docs/reference/gpu.md
      - docs/reference/verification.md
      - docs/reference/outputs.md
      - docs/reference/precisions.md
      - docs/reference/tune.md
      - docs/reference/shapes.md
      - docs/reference/generation.md
      - docs/reference/training.md
      - docs/reference/partial.md
      - docs/reference/timing.md
      - docs/reference/compare.md
      - docs/reference/versions.md
      - docs/reference/explain.md
      - docs/reference/site.md
      - docs/reference/resources.md
      - docs/reference/cluster.md
  - Measurements: docs/measurements.md
  - Project:
      - Contents: docs/README.md
      - CONTRIBUTING.md
      - CHANGELOG.md
