# These are the tools that CI pins, from .venv. `make lint` installs them.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.(cpp|h|cu|cuh)$
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^pymask/
        pass_filenames: false
