# Runs the server, which is $0, as a child. It has no handler for SIGTERM, so as process 1 it would wait for SIGKILL.
#
# This file and cache.sh are written into manifests. Kubernetes expands a dollar sign that a parenthesis or another
# dollar sign follows, so they use backquotes and expr.
server=
janitor=

finish() {
  kill $server $janitor 2>/dev/null
  [ -z "$server" ] || wait "$server"
  exit "$1"
}
trap 'finish 0' TERM INT

run_server() {
  "$0" "$@" &
  server=$!
  wait "$server"
  status=$?
  server=
}
