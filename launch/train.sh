#!/usr/bin/env bash
# launch/train.sh RECIPE [flags]: `samestep train`, after installing the project into .venv on first use.
# With SAMESTEP_PYTHON set, it uses that interpreter and installs nothing.
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/environment.sh"

use_environment
exec "$python" -m common.cli train "$@"
