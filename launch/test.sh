#!/usr/bin/env bash
# launch/test.sh [pytest's arguments]: runs the tests, after installing what they need into .venv.
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/environment.sh"

use_environment test
cd "$root"
# The tests start hundreds of processes, each of which would compile the source anew where Python may not cache it.
"$python" -m compileall -q common recipes tests/toy
exec "$python" -m pytest --numprocesses auto --maxprocesses 4 --dist loadgroup "$@"
