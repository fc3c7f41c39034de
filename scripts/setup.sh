# shellcheck shell=bash
# Installing and building, for the other scripts to source. They run in the repository's root.

# Installs those of the Debian packages that are missing, or prints the command that would.
install_packages() {
  local missing=() package as_root=()
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian or Ubuntu, so wick expects your system's form of: $*" >&2
    return
  fi
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo -n)
  echo "Installing ${missing[*]}" >&2
  if "${as_root[@]}" true 2>/dev/null; then
    "${as_root[@]}" apt-get update -qq >&2 || true
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${missing[@]}" >/dev/null &&
      return
  fi
  echo "Could not install them. Run this, then try again:" >&2
  echo "  sudo apt-get update && sudo apt-get install -y ${missing[*]}" >&2
  return 1
}

install_build_packages() {
  local packages=(gcc g++ make cmake pkg-config libhdf5-dev libjansson-dev zlib1g-dev)
  [[ $(uname -m) != x86_64 ]] || packages+=(libxsmm-dev)
  install_packages "${packages[@]}"
}

# Prints the path of a Python that has the modules, making a virtual environment for them if it must.
python_with() {
  local folder=${XDG_CACHE_HOME:-$HOME/.cache}/wick/python python
  local check="import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
  for python in "$folder/bin/python" python3; do
    "$python" -c "$check" "$@" 2>/dev/null && command -v "$python" && return
  done
  install_packages python3 python3-venv || return
  echo "Installing $* into $folder" >&2
  [[ -x $folder/bin/pip ]] || python3 -m venv "$folder" >&2 || return
  "$folder/bin/python" -m pip install -q "$@" >&2 && echo "$folder/bin/python"
}

# usage: build FOLDER 'TARGET...' [CMAKE_OPTION...]
build() {
  local targets
  read -ra targets <<<"$2"
  cmake -S . -B "$1" "${@:3}" --log-level=WARNING >/dev/null
  cmake --build "$1" --target "${targets[@]}" --parallel "$(nproc)" | { grep -v -e Building -e Linking -e 'Built target' || true; }
}
