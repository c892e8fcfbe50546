#!/usr/bin/env bash
# Installs worldloop with no extras, from a built wheel and then from this repository's URL, and trains with each,
# far from the checkout. The URL gives what is committed.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
home=$(mktemp -d)
trap 'rm -rf "$home"' EXIT
cd "$home"

"${PYTHON:-python3}" -m venv venv
pip() { venv/bin/python -m pip --quiet --disable-pip-version-check "$@"; }
pip wheel --no-deps --wheel-dir dist "$checkout"
pip install --no-compile --constraint "$checkout/constraints.txt" dist/worldloop-*.whl

# Every tracked file of the package is in the wheel: prompts, recipes and the report's scripts too.
git -C "$checkout/src" ls-files | sort > tracked
venv/bin/python -m zipfile --list dist/worldloop-*.whl | cut -d ' ' -f 1 | sort > packed
if comm -23 tracked packed | grep .; then
  echo "these files are not in the wheel" >&2
  exit 1
fi

cp "$checkout"/examples/key_and_door.{py,yaml} .
short=(stages.0.steps=20 stages.1.steps=2 stages.1.tasks=8 evaluation.episodes=8)
use() {
  venv/bin/worldloop train "$1" "${short[@]}" --out "runs/$2" --json | grep '"steps": 22' > /dev/null
  test -s "runs/$2/report.html"
}
venv/bin/worldloop list > /dev/null
use demo demo
venv/bin/worldloop eval --env frozenlake --model runs/demo
if venv/bin/worldloop play gym:Taxi-v4 2> said || ! grep "pip install 'gymnasium" said; then
  echo "a missing extra was not named" >&2
  exit 1
fi

pip uninstall --yes worldloop
pip install "git+file://$checkout"
venv/bin/worldloop check-env key_and_door.py:KeyAndDoor
use key_and_door.yaml own
echo "The wheel and the git URL both install and train."
