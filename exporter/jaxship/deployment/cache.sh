# Runs the server with XLA's cache, if that is fit to use. XLA fails a load for any trouble with the cache.
cache_flag=--tf_xla_persistent_cache_directory=
other_flags=${TF_XLA_FLAGS%"$cache_flag"*}
spare_kib=131072

# The entries are machine code, so the folder's name ends in a digest of all that decides it.
describe_compiler() {
  grep -m 2 -E '^(model name|flags|Features)' /proc/cpuinfo
  nvidia-smi --query-gpu=name,driver_version --format=csv,noheader
  echo "$XLA_FLAGS"
}
folder=${TF_XLA_FLAGS##*"$cache_flag"}-`describe_compiler 2>/dev/null | sha256sum | cut -c 1-16`
volume=${folder%/*}

free_kib() {
  df -Pk "$volume" | awk 'NR == 2 { print $4 }'
}

# Removes the oldest entries, of any release, until the rest are within the limit and leave the volume some room.
prune() {
  free=`free_kib`
  find "$volume" -mindepth 2 -maxdepth 2 -type f -regex '.*/[0-9.]+\(-gpu\)?-[0-9a-f]+/[^/]*' -printf '%T@ %s %p\n' |
    sort -n |
    awk -v limit_mib="${XLA_CACHE_MIB:-1024}" -v free="$free" -v spare="$spare_kib" '
      { kib[NR] = $2 / 1024; used += kib[NR]; sub(/^[^ ]+ [^ ]+ /, ""); path[NR] = $0 }
      END {
        excess = used - limit_mib * 1024
        if (excess < 2 * spare - free) excess = 2 * spare - free
        for (i = 1; i <= NR && excess > 0; i++) { print path[i]; excess -= kib[i] }
      }' |
    xargs -r -d '\n' rm -f
}

# Prints the offset at which protobuf field number $2 of file $1 ends, if it starts at offset $3.
end_of_field() {
  od -An -tu1 -j "$3" -N 8 "$1" | awk -v number="$2" -v start="$3" '
    $1 == 8 * number + 2 {
      for (i = 2; i <= NF; i++) {
        size += $i % 128 * 128 ^ (i - 2)
        if ($i < 128) { printf "%.0f", start + i + size; exit }
      }
    }'
}

# An entry is three fields: its key, its program and its code. A power cut leaves it short, or its end as zeros.
is_whole() {
  end=0
  for number in 1 2 3; do
    end=`end_of_field "$1" "$number" "$end"`
    [ -n "$end" ] || return 1
  done
  [ "$end" -eq "`stat -c %s "$1"`" ] && [ "`tail -c 512 "$1" | tr -d '\0' | wc -c`" -gt 0 ]
}

prepare_cache() {
  prune
  mkdir -p "$folder" || return 1
  trial=`mktemp -p "$folder"` && rm "$trial" || return 1
  [ "`free_kib`" -ge "$spare_kib" ] || return 1
  for entry in "$folder"/*.pb; do
    is_whole "$entry" || rm -rf "$entry" || return 1
  done
}

keep_pruning() {
  exec >/dev/null 2>&1 # For good, so that it holds no copy of the output if it outlives the server.
  trap 'kill $!; exit' TERM
  while kill -0 "${$}"; do
    sleep 30 &
    wait
    prune
  done
}

if [ "$other_flags" = "$TF_XLA_FLAGS" ]; then
  echo "TF_XLA_FLAGS names no cache for XLA" >&2
elif prepare_cache 2>/dev/null; then
  export TF_XLA_FLAGS="$other_flags$cache_flag$folder"
  keep_pruning &
  janitor=$!
  run_server "$@"
  # It was stopped, or killed for its memory. Any other failure may come from an entry that only looks whole.
  case $status in 0 | 137 | 143) finish "$status" ;; esac
  rm -f "$folder"/*.pb
  # A crash is the orchestrator's to count. The server exits with 255 when a model does not load.
  [ "$status" -lt 128 ] || [ "$status" -eq 255 ] || finish "$status"
  echo "the server failed, so it starts again without XLA's cache" >&2
else
  echo "$volume is full or cannot be written, so the server starts without XLA's cache" >&2
fi
export TF_XLA_FLAGS="$other_flags"
