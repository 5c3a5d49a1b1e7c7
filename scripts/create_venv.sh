#!/bin/sh
# Ensures that .venv exists, uses the Python version in .python-version, and belongs to this
# checkout. A valid .venv is left unchanged. Set PYTHON to try that interpreter first.
set -eu
cd "$(dirname "$0")/.."
version=$(tr -d '[:space:]' <.python-version)
checkout=$(pwd -P)

has_required_version() {
  [ "$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" = "$version" ]
}

find_interpreter() {
  for candidate in "${PYTHON:-}" "python$version" python3 python; do
    if has_required_version "$candidate"; then
      echo "$candidate"
      return
    fi
  done
  command -v uv >/dev/null || return 1
  uv python find --system "$version" 2>/dev/null ||
    { uv python install --no-bin "$version" >&2 && uv python find --system "$version"; }
}

# Scripts and the editable install contain absolute paths, so a moved or copied .venv is invalid.
is_venv_valid() {
  has_required_version .venv/bin/python && [ -e .venv/bin/pip ] &&
    { [ ! -e .venv/checkout ] || [ "$(cat .venv/checkout)" = "$checkout" ]; }
}

if is_venv_valid; then
  [ -e .venv/checkout ] || echo "$checkout" >.venv/checkout
  exit 0
fi

if ! python=$(find_interpreter); then
  echo "lpsearch needs Python $version: install it (https://www.python.org/downloads/) or uv, which fetches it (https://docs.astral.sh/uv/), and run make again." >&2
  exit 1
fi

# The interpreter may be .venv's own, if that is activated.
python=$("$python" -c 'import sys; print(sys._base_executable)')
echo "Creating .venv with $python." >&2
rm -rf .venv
"$python" -m venv .venv
echo "$checkout" >.venv/checkout
