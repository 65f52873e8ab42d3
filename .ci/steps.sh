# Sourced by the CI scripts, to name their steps and to time each one.
# shellcheck shell=bash

step_name=
step_times=()

# step NAME: ends the step before it, and starts the next.
step() {
  end_step
  step_name=$1
  step_start=$SECONDS
  printf '\n== %s\n' "$1"
}

end_step() {
  if [ -n "$step_name" ]; then
    step_times+=("$(printf '%5d s  %s' $((SECONDS - step_start)) "$step_name")")
  fi
  step_name=
}

print_times() {
  end_step
  printf '\n'
  printf '%s\n' "${step_times[@]}"
  printf '%5d s  in all\n' "$SECONDS"
}

trap print_times EXIT
