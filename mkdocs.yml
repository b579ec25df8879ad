site_name: Rondo
site_dir: build/manual
use_directory_urls: false
hooks: [tools/manual_hooks.py]
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [manual.css]
plugins: [search]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, toc: {permalink: true}]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
not_in_nav: /examples/
nav:
  - index.md
  - Getting started: [install.md, finetune.md, library.md, migrating.md]
  - Training:
      [data.md, models.md, hub.md, lora.md, preferences.md, images.md, runs.md, report.md, hosts.md]
  - Using the result: [generation.md, serving.md]
  - Memory and speed:
      [memory.md, host_memory.md, precision.md, optimizers.md, plans.md, tracing.md, performance.md]
  - In your program: [embedding.md, pipelines.md, layers.md, ops.md]
  - cli.md
  - Inside Rondo:
      [runtime.md, kernels.md, extending.md, measurements.md, gpu-check.md, development.md]
