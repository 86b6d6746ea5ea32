# shellcheck shell=bash
# The little that the lab's tests need of a test runner.

passed=0 failed=0

check() { # DESCRIPTION COMMAND...
  local output
  if output=$("${@:2}" 2>&1); then
    echo "ok      $1"
    passed=$((passed + 1))
  else
    printf 'FAILED  %s\n%s\n' "$1" "$output"
    failed=$((failed + 1))
  fi
}

prints() { # TEXT COMMAND...
  local output
  output=$("${@:2}" 2>&1) && [[ $output == *"$1"* ]] || ! echo "$output"
}

fails_with() { # TEXT COMMAND...
  local output
  ! output=$("${@:2}" 2>&1) && [[ $output == *"$1"* ]] || ! echo "$output"
}

eventually() { # SECONDS COMMAND...
  local deadline=$((SECONDS + $1 * ${LAB_TIMEOUT_SCALE:-1}))
  until "${@:2}" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { "${@:2}"; return; }
    sleep 0.2
  done
}

finish() {
  echo "$passed passed, $failed failed"
  ((failed == 0))
}
