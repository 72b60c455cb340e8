# shellcheck shell=bash
# Sourced by the other scripts. `use_environment [EXTRAS]` sets $python to an interpreter that has the project.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
    if [[ -n ${SAMESTEP_PYTHON:-} ]]; then
        python=$SAMESTEP_PYTHON
        command -v "$python" >/dev/null || { echo "error: SAMESTEP_PYTHON=$python is not a program" >&2; exit 2; }
    else
        python=$root/.venv/bin/python
        "$(find_python)" "$root/launch/install.py" "$@" >&2
    fi
    # This checkout's code, whatever is installed or lies in the working folder.
    export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONSAFEPATH=1
}

find_python() {
    local candidate
    for candidate in "$root/.venv/bin/python" python3 python3.13 python3.12 python3.11 python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "error: samestep needs Python 3.11 or newer on PATH, or SAMESTEP_PYTHON" >&2
    echo false
}
