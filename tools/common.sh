# shellcheck shell=bash
# What the scripts share. Sourcing this sets `root` to the checkout.

root=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
program=$(basename "$(dirname "$(readlink -f "$0")")")/$(basename "$0")
# Lets clones in other folders share ccache's results.
export CCACHE_BASEDIR=${CCACHE_BASEDIR:-$root}

say() { echo "$program: $*"; }

die() {
  say "$*" >&2
  exit 2
}

# Prints the comment that follows the script's first line.
usage() { sed -n '2,/^[^#]/s/^# \?//p' "$0"; }

# switched_off NAME: whether that environment variable is what CMake calls false.
switched_off() {
  local value=${!1:-}
  [[ ${value^^} =~ ^(OFF|0|NO|FALSE)$ ]]
}

# Sets `cuda` to ON and exports CUDACXX if there is a toolkit to build with. Otherwise sets `cuda`
# to OFF and `no_cuda_reason` to why.
find_cuda() {
  local nvcc version
  cuda=OFF
  no_cuda_reason="RONDO_CUDA is off"
  switched_off RONDO_CUDA && return
  no_cuda_reason="no CUDA toolkit was found"
  for nvcc in "${CUDACXX:-nvcc}" "${CUDACXX:-/usr/local/cuda/bin/nvcc}"; do
    nvcc=$(command -v "$nvcc") || continue
    version=$("$nvcc" --version | sed -n 's/.*release \([0-9.]*\).*/\1/p') || continue
    if printf '%s\n' 12.4 "$version" | sort --version-sort --check=quiet; then
      cuda=ON
      export CUDACXX=$nvcc
      return
    fi
    no_cuda_reason="$nvcc is from CUDA $version, and Rondo needs 12.4 or later"
  done
  [[ -z ${RONDO_CUDA:-} ]] || die "RONDO_CUDA is on, but $no_cuda_reason"
}

has_gpu() { [[ $(nvidia-smi -L 2>/dev/null) == *"GPU "* ]]; }

# configure FOLDER [OPTION...]: runs CMake, which is heard from only if it fails.
configure() {
  local folder=$1 options output switch
  shift
  find_cuda
  [[ $cuda == ON ]] || say "building for the CPU only: $no_cuda_reason"
  options=(-DRONDO_CUDA="$cuda" -DRONDO_CURL="${RONDO_CURL:-ON}")
  options+=(-DRONDO_IMAGES="${RONDO_IMAGES:-ON}")
  if switched_off RONDO_ARROW; then
    options+=(-DRONDO_ARROW=OFF)
  else
    options+=(-URONDO_ARROW -URONDO_ARROW_ROOT)
    [[ ! -d $arrow ]] || options+=(-DRONDO_ARROW_ROOT="$arrow")
  fi
  [[ -z ${RONDO_WERROR:-} ]] || options+=(-DRONDO_WERROR="$RONDO_WERROR")
  # The scripts share a build folder, so none may inherit another's architectures or switches.
  options+=(-UCMAKE_CUDA_ARCHITECTURES)
  for switch in RONDO_CUDNN RONDO_NCCL RONDO_MPI; do
    options+=("-U$switch")
    [[ -z ${!switch:-} ]] || options+=("-D$switch=${!switch}")
  done
  [[ -z ${CUDAARCHS:-} ]] || options+=(-DCMAKE_CUDA_ARCHITECTURES="$CUDAARCHS")
  output=$(cmake -S "$root" -B "$folder" -G Ninja --no-warn-unused-cli "${options[@]}" "$@" 2>&1) ||
    die "CMake failed:"$'\n'"$output"
}

# configure_with_tests FOLDER
# A GPU runs the code that users get. The simulator reads only PTX, and the oldest serves for all.
configure_with_tests() {
  has_gpu || export CUDAARCHS=${CUDAARCHS:-80}
  configure "$1" -DRONDO_TESTS=ON
}

# compile FOLDER [TARGET...]
compile() { ninja -j "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" -C "$@"; }

cache=${XDG_CACHE_HOME:-$HOME/.cache}/rondo
arrow_version=27.0.0
arrow=$cache/arrow-$arrow_version

# prepare_venv REQUIREMENTS: sets `venv` to a Python environment with those packages.
prepare_venv() {
  venv=$cache/venv-$({ python3 -VV; cat "$1"; } | sha256sum | cut -c1-16)
  mkdir -p "$cache"
  (
    flock 9
    [[ ! -e $venv/complete ]] || exit 0
    say "installing into $venv: $(grep -v '^#' "$1" | xargs)"
    python3 -m venv --clear "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check -r "$1"
    touch "$venv/complete"
  ) 9>"$venv.lock"
}

passed=0
failed=0
skipped=0

# sum_of PATTERN FILE: adds up the numbers that the pattern's group matches.
sum_of() { sed -nE "s/^$1.*/\1/p" "$2" | awk '{ sum += $1 } END { print sum + 0 }'; }

# count_cases NAME STATUS LOG: adds GoogleTest's cases in LOG to the counts, and reports them. A
# STATUS other than 0 is at least one failure, since a program can crash or be faulted at exit.
count_cases() {
  local ran good absent bad
  ran=$(sum_of '\[==========\] ([0-9]+) tests? from' "$3")
  good=$(sum_of '\[  PASSED  \] ([0-9]+) tests?' "$3")
  absent=$(sum_of '\[  SKIPPED \] ([0-9]+) tests?' "$3")
  bad=$((ran - good - absent))
  (($2 == 0 || bad > 0)) || bad=1
  passed=$((passed + good))
  failed=$((failed + bad))
  skipped=$((skipped + absent))
  say "$1: passed $good, failed $bad, skipped $absent"
  sed -n '/: Skipped$/{n;s/^/    skipped: /p}' "$3" | sort -u
}

# count_failure MESSAGE
count_failure() {
  say "FAILED: $*"
  failed=$((failed + 1))
}

# Ends a script with its counts, which .ci/run reads.
finish() {
  say "in all: passed $passed, failed $failed, skipped $skipped"
  exit $((failed > 0))
}
