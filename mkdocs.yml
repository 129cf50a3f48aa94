site_name: silva_jax
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: examples/*.md
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.indexes]

markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # Types are in the signatures, where a shape is a string that griffe cannot parse.
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            merge_init_into_class: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - Tour: index.md
  - Guides:
      - solver.md
      - diagnostics.md
      - own-family.md
      - graphs.md
      - training.md
      - devices.md
      - evidence.md
      - data.md
      - tables.md
      - from-silva-networks.md
  - Families:
      - families/index.md
      - Graphs:
          - families/silva_layer.md
          - families/silva_graph.md
          - families/silva_graph_preset.md
          - families/message_passing_deq.md
      - Dense:
          - families/compact_deq.md
          - families/mdeq.md
          - families/silva_cortex.md
          - families/silva_cortex_network.md
      - Guarantees:
          - families/silva_lipschitz_mdeq.md
          - families/silva_lipschitz_mdeq_image.md
          - families/silva_subhomogeneous_equilibrium.md
          - families/silva_lipschitz_robust_equilibrium.md
          - families/silva_serialized_smoothing_equilibrium.md
          - families/silva_certified_equilibrium.md
          - families/silva_recurrent_equilibrium_network.md
          - families/silva_bayesian_deq.md
      - Imaging:
          - families/silva_inverse_imaging_equilibrium.md
          - families/silva_snapshot_compressive_equilibrium.md
          - families/silva_magnetic_particle_equilibrium.md
          - families/silva_sparse_hyperspectral_equilibrium.md
          - families/silva_diffusion_restoration_equilibrium.md
          - families/silva_image_matting_equilibrium.md
          - families/silva_deq_flow.md
          - families/multiscale_vision_deq.md
      - Science:
          - families/silva_algorithmic_reasoner.md
          - families/silva_hamiltonian_equilibrium.md
          - families/silva_fno_deq.md
          - families/silva_implicit_spatiotemporal.md
          - families/silva_joint_inference_equilibrium.md
          - families/silva_dynamic_economic_equilibrium.md
  - API:
      - api/solvers.md
      - api/layers.md
      - api/families.md
      - api/graph.md
      - api/nn.md
      - api/diagnostics.md
      - api/experiments.md
      - api/data.md
  - benchmarks.md
  - architecture.md
