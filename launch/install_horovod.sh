#!/usr/bin/env bash
# launch/install_horovod.sh [cpu|nccl]: builds Horovod for the installed torch, and installs it.
# The default is nccl where torch sees a GPU. $CXX chooses the compiler. The wheel is cached under
# $SAMESTEP_CACHE or ~/.cache/samestep.
set -euo pipefail
source "$(dirname "$(readlink -f "$0")")/environment.sh"

version=0.28.1
checksum=92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0

fail() { echo "error: $1" >&2; exit 2; }
ask() { "$python" -c "import torch; print($1)"; }
pip() { "$python" -m pip --quiet "$@"; }

configure_for_cpu() {
    # Beside a CUDA build of torch, Horovod would look for CUDA even for a CPU build.
    sed -i '/^if (Pytorch_CUDA OR Pytorch_ROCM)/i set(Pytorch_CUDA FALSE)' cmake/Modules/FindPytorch.cmake
}

configure_for_nccl() {
    local nvcc nccl
    nvcc=$(command -v "${CUDA_HOME:+$CUDA_HOME/bin/}nvcc") || fail "an NCCL build needs nvcc: set CUDA_HOME"
    export CUDA_HOME=${CUDA_HOME:-$(dirname "$(dirname "$(readlink -f "$nvcc")")")}
    export HOROVOD_CUDA_HOME=$CUDA_HOME HOROVOD_GPU_OPERATIONS=NCCL HOROVOD_NCCL_LINK=SHARED
    # Its kernels ask for C++11, in which nvcc can't read the headers of GCC 14 or CUDA 13.
    sed -i -E 's/(CMAKE_CUDA_STANDARD) [0-9]+/\1 17/' horovod/common/ops/cuda/CMakeLists.txt
    nccl=$(ask 'torch.__path__[0]')/../nvidia/nccl
    if [[ -z ${HOROVOD_NCCL_HOME:-} && -d $nccl ]]; then
        # The NCCL that pip installed for torch lacks the unversioned name that the linker asks for.
        export HOROVOD_NCCL_HOME=$PWD/nccl
        mkdir -p nccl/lib
        ln -s "$nccl/include" nccl/include
        ln -s "$nccl/lib/libnccl.so.2" nccl/lib/libnccl.so
    fi
}

build() {
    command -v "$compiler" >/dev/null || fail "building Horovod needs $compiler and make"
    echo "Building Horovod $version for $target. This takes about five CPU-minutes, once." >&2
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch"
    unset PYTHONSAFEPATH # Horovod's setup.py imports from its own folder.
    pip install cffi packaging setuptools wheel
    if ! command -v cmake >/dev/null; then
        pip install cmake
        PATH=$("$python" -c 'import cmake; print(cmake.CMAKE_BIN_DIR)'):$PATH
    fi
    echo "horovod==$version --hash=sha256:$checksum" >source.txt
    pip download --no-deps --no-binary horovod --no-build-isolation --require-hashes -r source.txt
    tar xzf "horovod-$version.tar.gz"
    cd "horovod-$version"

    # The last release asks for C++14, and torch's headers need C++20.
    sed -i -E 's/(CMAKE_CXX_STANDARD) [0-9]+/\1 20/' CMakeLists.txt horovod/torch/CMakeLists.txt
    # It counts on other standard headers to bring these two along, which they no longer do from GCC 13 on.
    export CXX=$compiler CXXFLAGS="-include cstdint -include string ${CXXFLAGS:-}"
    # Its copy of FlatBuffers assigns to constant members, which GCC 14 refuses even in an unused template.
    sed -i 's/pointer const data_;/pointer data_;/; s/const size_type count_;/size_type count_;/' \
        third_party/flatbuffers/include/flatbuffers/stl_emulation.h
    # The time goes into Gloo and NCCL, so more optimisation would only slow the build.
    sed -i '1a set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O1 -DNDEBUG" CACHE STRING "")' CMakeLists.txt
    # One of its connections ignores the chosen interface and goes by the host's name, so it crashes where
    # that name is unknown, as in a container, and can't reach other hosts where it means loopback.
    sed -i '/::InitializeForProcessSet/,/^}/s/iface = gloo_iface_/iface = global_context.gloo_iface_/' \
        horovod/common/gloo/gloo_context.cc
    "configure_for_$target"
    HOROVOD_WITH_PYTORCH=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1 HOROVOD_WITHOUT_TENSORFLOW=1 \
        HOROVOD_WITHOUT_MXNET=1 CMAKE_POLICY_VERSION_MINIMUM=3.5 MAKEFLAGS=${MAKEFLAGS:--j$(nproc)} \
        pip wheel --no-build-isolation --no-deps --no-cache-dir --wheel-dir "$scratch/built" .
    mkdir -p "$wheels"
    cp "$scratch"/built/horovod-*.whl "$wheels/.partial-$$"
    mv "$wheels/.partial-$$" "$wheels/$(basename "$scratch"/built/horovod-*.whl)"
}

use_environment
compiler=${CXX:-g++}
python=$(command -v "$python")
[[ $python == /* ]] || python=$PWD/$python
target=${1:-$(ask '"nccl" if torch.cuda.is_available() else "cpu"')}
[[ $target == cpu || $target == nccl ]] || fail "the argument is cpu or nccl, not $target"
if [[ $target == nccl ]]; then
    export HOROVOD_BUILD_CUDA_CC_LIST=${HOROVOD_BUILD_CUDA_CC_LIST:-80,86,89,90}
fi

# Horovod compiles for the vector instructions of the machine that builds it.
instructions=$(grep -m1 -owE 'avx|f16c|fma' /proc/cpuinfo | sort -u || true)
key=$(echo "$("$python" -V) $(ask torch.__version__) $(uname -m) $instructions ${HOROVOD_BUILD_CUDA_CC_LIST:-}" \
    "${CXX:-}" "$(cat "$root/launch/install_horovod.sh")" | sha256sum | cut -c1-16)
wheels=$(realpath -m "${SAMESTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/samestep}/horovod-$target-$key")

compgen -G "$wheels/horovod-*.whl" >/dev/null || (build)
pip install --force-reinstall --no-deps "$wheels"/horovod-*.whl
pip install "$wheels"/horovod-*.whl
"$python" -c 'import horovod.torch as hvd; assert hvd.gloo_built(); print("Horovod is installed.")'
