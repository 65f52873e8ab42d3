# Sourced by the scripts that need programs. Installs only what is missing.
# shellcheck shell=bash

tools=${WEIR_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/weir-tools}

have() { command -v "$1" >/dev/null; }

apt_install() {
  local sudo=
  [ "$(id -u)" -eq 0 ] || sudo=sudo
  have apt-get && $sudo apt-get update -qq &&
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$1"
}

# Unpacks a Debian package in a folder of its own, as installing it would start its server.
deb_install() {
  local folder=$tools/deb-$1 sudo=
  [ "$(id -u)" -eq 0 ] || sudo=sudo
  if [ ! -d "$folder/usr/bin" ]; then
    have apt-get && $sudo apt-get update -qq && mkdir -p "$folder" &&
      (cd "$folder" && apt-get download -qq "$1" && dpkg -x ./*.deb . && rm ./*.deb) || return 1
  fi
  PATH=$PATH:$folder/usr/bin
}

brew_install() { have brew && brew install "$1"; }

# Installs a conda-forge package in a folder of its own, and prints the folder's bin/.
conda_folder() {
  local folder=$tools/${1//=/-} conda
  if [ ! -e "$folder/.installed" ]; then
    conda=$(command -v micromamba || command -v mamba || command -v conda) || {
      echo "$1 comes from conda-forge: install micromamba, mamba or conda" >&2
      return 1
    }
    rm -rf "$folder"
    "$conda" create -q -y -p "$folder" --override-channels -c conda-forge "$1" >&2 || return 1
    touch "$folder/.installed"
  fi
  echo "$folder/bin"
}

conda_install() {
  local bin
  bin=$(conda_folder "$1") && PATH=$PATH:$bin
}

# Installs one version of a crate's program in a folder of its own, and prints the folder's bin/.
cargo_folder() {
  local folder=$tools/$1-$2
  [ -x "$folder/bin/$1" ] || cargo install -q --locked --debug --root "$folder" --version "$2" "$1" >&2 || return 1
  echo "$folder/bin"
}

cargo_install() { cargo install --locked "$1"; }

# need PROGRAM MANAGER=PACKAGE…: tries each package manager in turn.
need() {
  local program=$1 way
  shift
  for way in "$@"; do
    have "$program" || "${way%%=*}_install" "${way#*=}" >&2 || true
  done
  have "$program" || {
    echo "cannot install $program (tried $*); install it and run this again" >&2
    return 1
  }
}

# Turns WEIR_REDIS_SERVER, which may be a program or a short name, into a program.
need_redis() {
  case ${WEIR_REDIS_SERVER:-} in
    '') need redis-server apt=redis-server brew=redis conda=redis-server ;;
    redis-[0-9]*) WEIR_REDIS_SERVER=$(conda_folder "redis-server=${WEIR_REDIS_SERVER#redis-}")/redis-server ;;
    valkey-[0-9]*) WEIR_REDIS_SERVER=$(conda_folder "valkey-server=${WEIR_REDIS_SERVER#valkey-}")/valkey-server ;;
  esac
  "${WEIR_REDIS_SERVER:-redis-server}" --version >&2
}

# python_with PACKAGE…: installs Python packages in an environment of their own, and prints its interpreter.
python_with() {
  local folder
  folder=$tools/python-$(tr -c 'a-z0-9.\n' - <<<"$*")
  if [ ! -e "$folder/.installed" ]; then
    need python3 apt=python3 brew=python conda=python || return 1
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv >&2 || return 1
    python3 -m venv --clear "$folder" >&2 && "$folder/bin/pip" install -q "$@" >&2 || return 1
    touch "$folder/.installed"
  fi
  echo "$folder/bin/python"
}
