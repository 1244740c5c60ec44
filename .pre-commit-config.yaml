# The project's own tools, from the environment that `make lint` makes.
repos:
  - repo: local
    hooks:
      - id: environment
        name: environment
        entry: make --silent .venv/.has-lint
        language: system
        types: [python]
        pass_filenames: false
        fail_fast: true
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^chunkflow/
        pass_filenames: false
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        files: ^chunkflow/
        pass_filenames: false
