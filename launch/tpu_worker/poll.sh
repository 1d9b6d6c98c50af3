# Prints the new lines of process 0's log, and then the worker's state.
# JAX numbers the processes by the chips' places, so each worker's log says whether it is 0's.
if test -s marsjax.status; then state=$(cat marsjax.status)
elif grep -qs launch/train.py "/proc/$(cat marsjax.pid 2> /dev/null)/cmdline"; then state=running
else state=$(cat marsjax.status 2> /dev/null || echo idle); fi
if grep -qs '^process 0 of' marsjax.log || ! grep -qs '^process [0-9]* of' marsjax.log; then
  lines=$(cat marsjax.log 2> /dev/null | wc -l) shown=$(cat marsjax.shown 2> /dev/null || echo 0)
  head -n "$lines" marsjax.log 2> /dev/null | tail -n "+$((shown + 1))"
  echo "$lines" > marsjax.shown
else case "$state" in running | idle | 0 | 143) ;; *) tail -n 3 marsjax.log ;; esac; fi
echo "marsjax-state:$state"
